"""Reads any workload into a graph, and finds its distinct tasks."""

import hashlib
import importlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import s_tir

from db.records import SourceRecord
from search_spaces import ir
from search_spaces.sizes import NeedsOneSize, SizeRange
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.errors import InputError
from tuner.graph.distinct_tasks import distinct_tasks, ranges_in_graph
from tuner.graph.memory import check_fits_memory
from tuner.graph.operator_graph import OperatorGraph
from tuner.graph.passes.context import GraphChoices, PassContext
from tuner.graph.passes.pipeline import lower_graph
from tuner.graph.task_graph import DistinctTask, Graph, RangedTask, Workload
from tuner.workloads.dims import Dims, sizes_of, spelled
from tuner.workloads.formats import FORMATS, WorkloadFile
from tuner.workloads.python_file import graph_of_object
from tuner.workloads.related_sizes import read_with_related_sizes
from tuner.workloads.source import identify
from tuner.workloads.spec_graph import graph_of_spec


def load_workload(
    workload: str | os.PathLike[str] | Any,
    dims: Dims,
    target: Target | None = None,
    choices: GraphChoices | None = None,
) -> Workload:
    """`workload` is a spec, a file, a PrimFunc or an IRModule. `dims` sets symbolic sizes.

    A model's tasks may depend on the target. That of a spec or a lone function does not.
    One that is loaded already is returned as it is.
    """
    if isinstance(workload, Workload):
        return workload
    sizes = sizes_of(dims)
    context = PassContext(target, choices or GraphChoices())
    if isinstance(workload, str | os.PathLike):
        source = identify(workload, dims)
        origin = source.origin
        read = _read_file(origin) if isinstance(origin, WorkloadFile) else graph_of_spec(origin)
        path = origin.path.absolute() if isinstance(origin, WorkloadFile) else None
        return replace(_lowered(read, context, (source.key, source.name)), path=path)
    return _lowered(graph_of_object(workload, sizes, "the workload"), context, None)


def lower_again(workload: Workload, context: PassContext) -> Workload:
    """The same workload for another target, other choices or other sizes of its ranges."""
    if workload.operators is None:
        return workload
    known_as = workload.source.key, workload.source.name
    return replace(_lowered(workload.operators, context, known_as), path=workload.path)


def _lowered(
    read: OperatorGraph | Graph, context: PassContext, known_as: tuple[str, str] | None
) -> Workload:
    operators = read if isinstance(read, OperatorGraph) else None
    where = known_as[1] if known_as else "the workload"
    try:
        graph = lower_graph(read, context) if isinstance(read, OperatorGraph) else read
        tasks, ranged = distinct_tasks(graph)
    except NeedsOneSize as fault:
        raise InputError(f"{where} cannot be computed {fault}") from None
    ranges = ranges_in_graph(graph)
    _check_ranges(where, ranges, ranged, bool(tasks), context.target)
    for task in tasks:
        check_fits_memory(task.record.label, _buffers_of(task.task))
    for each in ranged:
        check_fits_memory(each.label, _buffers_of(each.task))
    key, name = known_as or (_key_of_tasks(tasks), _name_of_tasks(tasks, ranges))
    if not tasks:
        raise InputError(f"{name} only passes on inputs and constants; give a model that computes")
    counts = tuple((task.record, len(task.steps)) for task in tasks)
    source = SourceRecord(key, name, counts)
    return Workload(source, graph, tasks, operators, ranged=ranged, ranges=ranges)


def _check_ranges(
    where: str,
    ranges: Sequence[SizeRange],
    ranged: Sequence[RangedTask],
    has_tasks: bool,
    target: Target | None,
) -> None:
    if ranges and target is not None and target.cpu is None:
        cause = "only a CPU's kernels take sizes at run time"
    elif ranged and not has_tasks:
        cause = "it is not a list of blocks that each fill one buffer from one formula"
    else:
        return
    flags = " ".join(f"--dim {size.name}=N" for size in ranges)
    names = " and ".join(size.name for size in ranges)
    raise InputError(f"{names} cannot be a range in {where}, since {cause}; give {flags}")


def _read_file(file: WorkloadFile) -> OperatorGraph | Graph:
    suffix = file.path.suffix.lower()
    kind = FORMATS[suffix]
    try:
        reader = importlib.import_module(kind.module)
    except ModuleNotFoundError as error:
        if kind.extra is None:
            raise
        raise InputError(
            f"reading {suffix} files needs the package {error.name}; "
            f"in the clone, run: pip install '.[{kind.extra}]'"
        ) from None
    read = read_with_related_sizes(lambda sizes: reader.read(replace(file, dims=sizes)), file.dims)
    return replace(read, steps=kind.steps) if isinstance(read, OperatorGraph) else read


def _buffers_of(task: Task) -> list[ir.Buffer]:
    body = task.original.body
    allocated = body.block.alloc_buffers if isinstance(body, s_tir.SBlockRealize) else []
    return [*task.original.params, *allocated]


def _key_of_tasks(tasks: tuple[DistinctTask, ...]) -> str:
    text = " ".join(f"{task.record.workload_id}*{len(task.steps)}" for task in tasks)
    return f"tasks:{hashlib.sha256(text.encode()).hexdigest()}"


def _name_of_tasks(tasks: tuple[DistinctTask, ...], ranges: Sequence[SizeRange]) -> str:
    name = tasks[0].record.label if len(tasks) == 1 else f"a module of {len(tasks)} tasks"
    return f"{name} ({', '.join(spelled(n.name, n) for n in ranges)})" if ranges else name
