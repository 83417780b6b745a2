"""Takes in a PrimFunc that the user wrote, and gives it its sizes."""

from collections.abc import Mapping, Sequence

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import PrimFunc, Var
from search_spaces.ranges.tasks import ranges_of, stages_of, with_values
from search_spaces.size_expressions import size_of
from search_spaces.sizes import NeedsOneSize, largest
from search_spaces.stages import write_stages
from search_spaces.task import Task
from search_spaces.variants.v2.loops import stages_of_loops
from tuner.errors import InputError
from tuner.graph.formulas import INDEX
from tuner.workloads.dims import check_dims_match
from tuner.workloads.overruns import check_reads_inside


def task_of_prim_func(func: PrimFunc, dims: Mapping[str, int], where: str) -> Task:
    symbols = _symbols(func)
    check_dims_match(where, [str(symbol.name) for symbol in symbols], dims)
    marked = [int(position) for position in (func.attrs or {}).get("layout_free_buffers", [])]
    buffers = [i for i, param in enumerate(func.params) if ir.is_buffer(param)]
    static = with_values(func, {symbol: dims[str(symbol.name)] for symbol in symbols})
    for param in static.params:
        if not ir.is_buffer(param):
            raise InputError(
                f"{where}: parameter {param.name} is not a buffer; pass it as a T.Buffer, "
                "or write its value into the function"
            )
        if any(largest(extent) < 1 for extent in ir.shape_of(param)):
            raise InputError(f"{where}: {param.name} has no elements; make each size at least 1")
    task = Task.of(static, [buffers.index(i) for i in marked if i in buffers])
    if not task.outputs:
        raise InputError(f"{where} writes none of its parameters; pass its result as a buffer")
    if len(task.constants) < len(set(marked)) or task.constants.intersection(task.outputs):
        raise InputError(
            f"{where}: layout_free_buffers is {marked}; list only the positions of buffers that "
            "the function reads and does not write"
        )
    if ranges_of(task) and not stages_of(task):
        task = _as_stages(task)
    check_reads_inside(task, where)
    return task


def _as_stages(task: Task) -> Task:
    """Only stages can be tuned for a range, so plain loops are read as those first."""
    try:
        return Task(write_stages(task.original, stages_of_loops(task.original)), task.constants)
    except (NotApplicable, NeedsOneSize):
        return task


def with_shapes(
    func: PrimFunc, shapes: Sequence[Sequence[int]], scalars: Sequence[int]
) -> PrimFunc:
    """The function for buffers of these shapes, and these values of its other parameters."""
    buffers = [param for param in func.params if ir.is_buffer(param)]
    others = [param for param in func.params if not ir.is_buffer(param)]
    sizes = dict(zip(others, map(size_of, scalars), strict=False))
    for buffer, shape in zip(buffers, shapes, strict=True):
        pairs = zip(buffer.shape, shape, strict=True)
        sizes |= {extent: size for extent, size in pairs if isinstance(extent, tirx.Var)}
    return with_values(func, sizes)


def _symbols(func: PrimFunc) -> list[Var]:
    """The variables in the shapes of the parameters, and the parameters that are integers."""
    found = []
    for param in func.params:
        if ir.is_buffer(param):
            found += ir.collect(param.shape, tirx.Var)
        elif isinstance(param.ty, tvm.ir.PrimType) and ir.dtype_of(param) in ("int32", INDEX):
            found.append(param)
    return list(dict.fromkeys(found))
