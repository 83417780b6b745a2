"""The variant `float32_sums`: a contraction of float16 or bfloat16 that is computed in float32."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import PrimFunc
from search_spaces.stages import Stage, new_axis, new_stage, write_stages
from search_spaces.task import Task
from search_spaces.variants.v1.factors import bare_factors


def rewrite(task: Task, *, stage: int, copied: Sequence[int]) -> PrimFunc:
    """The factors at the positions in `copied` are converted once, and the others at each use.

    A sum of halves is rounded only when it is complete.
    """
    anchor = task.stages[stage]
    factors, index = bare_factors(anchor), ir.dtype_of(anchor.axes[0].var)
    stages = list(task.stages[:stage])
    for position in copied:
        source, indices = factors[position].source, factors[position].indices
        axes = [new_axis(f"i{i}", extent, index) for i, extent in enumerate(ir.shape_of(source))]
        element = tirx.BufferLoad(source, [axis.var for axis in axes])
        stages.append(new_stage(f"widened{position}", axes, element.astype("float32")))
        factors[position] = tirx.BufferLoad(stages[-1].buffer, indices)
    product = factors[0].astype("float32") * factors[1].astype("float32")
    if (dtype := ir.dtype_of(anchor.buffer)) == "float32":
        stages.append(replace(anchor, value=product))
    else:
        axes = [
            new_axis(a.name, a.extent, ir.dtype_of(a.var), reduces=a.reduces) for a in anchor.axes
        ]
        renamed = {old.var: new.var for old, new in zip(anchor.axes, axes, strict=True)}
        assert anchor.init is not None
        term, init = ir.substitute([product, anchor.init.astype("float32")], renamed)
        stages.append(new_stage("wide_sums", axes, term, "sum", init))
        total = tirx.BufferLoad(stages[-1].buffer, [axis.var for axis in anchor.spatial_axes])
        stages.append(Stage(anchor.name, anchor.buffer, anchor.spatial_axes, total.astype(dtype)))
    return write_stages(task.func, [*stages, *task.stages[stage + 1 :]])
