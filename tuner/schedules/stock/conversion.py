"""Our candidates as schedules that stock TVM applies, and the other way round."""

import contextlib
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import tvm
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.candidate import Candidate
from search_spaces.errors import ReplayError
from search_spaces.ir import PrimFunc
from search_spaces.program import split_program
from search_spaces.task import Task
from search_spaces.traces import apply_trace, dump_trace
from search_spaces.variants import DIRECT
from tuner.errors import InputError
from tuner.graph.task_graph import Workload
from tuner.schedules.stock.renaming import renamed_trace
from tuner.workloads.loading import load_workload

#: Marks a block that SplitLayoutRewritePreproc moves out of its kernel.
PACKING = "meta_schedule.layout_rewrite_preproc"
#: The spaces under which trials from a stock tuning run, and from a stock database, are stored.
STOCK_SPACE, IMPORTED_SPACE, SPACE_VERSION = "stock", "imported", "1"
#: What MetaSchedule stores as the seconds of a trial that failed.
FAILED_SECONDS = 1e10
# How much a range test that is the same for all lanes slows a statement down.
_TEST_SLOWDOWN = 2.5


def workload_of(module: Any) -> Workload:
    """Of a module as MetaSchedule passes it round. Raises InputError if it cannot be a task."""
    functions = list(module.functions.values())
    if len(functions) != 1 or not isinstance(functions[0], tirx.PrimFunc):
        raise InputError("the workload is not one PrimFunc; give each function a module of its own")
    return load_workload(functions[0], {})


def candidate_from_stock(task: Task, trace: Any) -> Candidate:
    """`trace` is one of `task.original`."""
    return Candidate(DIRECT, renamed_trace(dump_trace(trace), task.original, task.func))


def trace_digest(candidate: Candidate) -> str:
    return hashlib.sha256(candidate.trace.encode()).hexdigest()[:16]


def stock_schedule(task: Task, trace: str, module: Any) -> Any:
    """A stored `direct` trace applied to `module`, which holds the task under any names.

    Raises ReplayError.
    """
    (func,) = module.functions.values()
    schedule = s_tir.Schedule(module, seed=1)
    apply_trace(renamed_trace(trace, task.func, func), schedule)
    for name in _unmarked_packings(task, schedule.mod["main"]):
        schedule.annotate(schedule.get_sblock(name), PACKING, True)
    if not schedule.trace.insts and isinstance(func.body, s_tir.SBlockRealize):
        # TVM's databases pass over a record without steps, such as the untuned function's.
        schedule.get_sblock(func.body.block.name_hint)
    return schedule


def with_portable_names(task: Task, trace: str, module: Any) -> tuple[Any, Any]:
    """The module and its schedule, under our names if the author gave two blocks the same."""
    with contextlib.suppress(ReplayError):
        return module, stock_schedule(task, trace, module)
    ours, (theirs,) = task.func, module.functions.values()
    func = tirx.PrimFunc(ours.params, ours.body, theirs.ret_type, theirs.attrs)
    renamed = tvm.IRModule({"main": func})
    return renamed, stock_schedule(task, trace, renamed)


def packs_weights(func: PrimFunc) -> bool:
    return any(PACKING in block.annotations for block in ir.collect(func.body, s_tir.SBlock))


def stock_slowdown(task: Task, func: PrimFunc) -> float:
    """Roughly how many times slower a scheduled function is without our lowering.

    TVM leaves range tests in the innermost loops, and runs a vector whose lanes are tested one
    lane at a time. Of the work on constants alone, it moves only packing out of the kernel.
    """
    program = split_program(task, func)
    ours, theirs = (sum(each) for each in zip((1, 1), *_work(program.kernel.body, ()), strict=True))
    if program.prepare is not None:
        moved = _packings(task, func)
        for nest in ir.statements_of(program.prepare.body.block.body):
            if ir.collect(nest, s_tir.SBlock)[0].name_hint not in moved:
                theirs += sum(slow for _, slow in _work(nest, ()))
    return float(theirs / ours)


def _work(statement: Any, loops: tuple[Any, ...]) -> Iterator[tuple[float, float]]:
    """For each innermost block, the statements that run under our lowering and under TVM's."""
    if isinstance(statement, tirx.For):
        yield from _work(statement.body, (*loops, statement))
    elif isinstance(statement, tirx.SeqStmt):
        for each in statement.seq:
            yield from _work(each, loops)
    elif isinstance(statement, s_tir.SBlockRealize):
        if ir.collect(statement.block.body, s_tir.SBlock):
            yield from _work(statement.block.body, loops)
            return
        sizes = {each: int(each.extent) for each in loops if isinstance(each.extent, tirx.IntImm)}
        lanes = {
            each.loop_var: n for each, n in sizes.items() if each.kind == tirx.ForKind.VECTORIZED
        }
        count = math.prod(sizes.values()) / math.prod(lanes.values())
        tested = _tested_loops(statement)
        scalars = math.prod(lanes.values()) if tested & lanes.keys() else 1
        yield count, count * scalars * (_TEST_SLOWDOWN if tested else 1)


def _tested_loops(realize: Any) -> set[ir.Var]:
    calls = ir.collect(realize.block.body, tvm.ir.Call)
    tests = [call.args[0] for call in calls if ir.call_name(call) == "if_then_else"]
    axes = [axis.var for axis in realize.block.iter_vars]
    bound = dict(zip(axes, realize.iter_values, strict=True))
    return ir.variables_in([realize.predicate, *(ir.substitute(test, bound) for test in tests)])


def _packings(task: Task, func: PrimFunc) -> dict[str, Any]:
    """The blocks that TVM can move: each a nest of its own, and the only reader of a constant."""
    if not task.constants or not isinstance(func.body, s_tir.SBlockRealize):
        return {}
    nests = [ir.collect(nest, s_tir.SBlock) for nest in ir.statements_of(func.body.block.body)]
    found = {}
    for constant in (func.params[position] for position in task.constants):
        readers = [blocks for blocks in nests if constant in ir.variables_in(blocks)]
        if len(readers) != 1 or len(readers[0]) != 1:
            continue
        (block,) = readers[0]
        if len(block.reads) != 1 or len(block.writes) != 1 or block.init is not None:
            continue
        packed = block.writes[0].source
        writers = [
            b for each in nests for b in each if any(w.source.same_as(packed) for w in b.writes)
        ]
        if len(writers) == 1 and packed not in set(func.params):
            found[str(block.name_hint)] = block
    return found


def _unmarked_packings(task: Task, func: PrimFunc) -> list[str]:
    return [
        name for name, block in _packings(task, func).items() if PACKING not in block.annotations
    ]
