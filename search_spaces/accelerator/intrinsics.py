"""A TVM tensor intrinsic for each instruction of a description."""

from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from search_spaces.accelerator.calls import Instruction
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.meaning import result_of
from search_spaces.ir import Buffer, PrimFunc, element_region, whole_region

_registered: set[str] = set()


def scope_of(role: str) -> str:
    return f"local.{role}"


def intrinsic_name(description: Description, instruction: Instruction, rows: int) -> str:
    return f"{instruction.function}.{rows}.{description.digest}"


def register_intrinsics(description: Description) -> None:
    if description.digest in _registered:
        return
    for instruction in description.instructions:
        for rows in instruction.row_counts if instruction.kind != "fill" else ():
            cut = instruction.model_copy(update={"shape": [rows, *instruction.shape[1:]]})
            s_tir.TensorIntrin.register(
                intrinsic_name(description, instruction, rows),
                _meaning(cut, _buffers(description, cut, strided=False)),
                _call(cut, _buffers(description, cut, strided=True)),
                override=True,
            )
    _registered.add(description.digest)


def _buffers(description: Description, instruction: Instruction, *, strided: bool) -> list[Buffer]:
    """`out`, `a` and `b`. Without symbolic strides, a tile of a wider buffer would be misread."""
    return [
        tirx.decl_buffer(
            shape,
            instruction.dtypes[name],
            name,
            strides=[*(tirx.Var("stride", "int32") for _ in shape[1:]), 1] if strided else None,
            scope=scope_of(instruction.roles[name]) if description.memory else "global",
            data_alignment=1,
            offset_factor=1,
            layout=None,
        )
        for name, shape in instruction.tiles.items()
    ]


def _meaning(instruction: Instruction, buffers: Sequence[Buffer]) -> PrimFunc:
    axes = instruction.operand_axes
    # TVM drops loops of one step before it compares, so the description must have none.
    kept = [axis for axis, extent in enumerate(instruction.shape) if extent > 1]
    loops, at = ({axis: tirx.Var(f"{name}{axis}", "int32") for axis in kept} for name in "iv")
    out, a, b = (
        tirx.BufferLoad(buffer, [at.get(axis, 0) for axis in axes[name]] or [0])
        for name, buffer in zip(axes, buffers, strict=True)
    )
    value = result_of(instruction, out, a, b)
    iterators = [
        tirx.IterVar(
            tvm.ir.Range(0, instruction.shape[axis]),
            at[axis],
            tirx.IterVar.DataPar if axis in axes["out"] else tirx.IterVar.CommReduce,
        )
        for axis in kept
    ]
    reads = [element_region(load) for load in ((a, b) if instruction.op else (out, a, b))]
    store = tirx.BufferStore(out.source, value, out.indices)
    block = s_tir.SBlock(iterators, reads, [element_region(out)], "update", store)
    body = s_tir.SBlockRealize(list(loops.values()), True, block)
    for axis in reversed(kept):
        body = tirx.For(loops[axis], 0, instruction.shape[axis], tirx.ForKind.SERIAL, body)
    return _function(instruction, buffers, body)


def _call(instruction: Instruction, buffers: Sequence[Buffer]) -> PrimFunc:
    """The lowering gives the call its real arguments, once addresses are known."""
    pointers = [buffer.access_ptr("r" if i else "rw") for i, buffer in enumerate(buffers)]
    strides = [stride for buffer in buffers for stride in buffer.strides[:-1]]
    call = tirx.call_extern("int32", instruction.function, *pointers, *strides)
    return _function(instruction, buffers, tirx.Evaluate(call))


def _function(instruction: Instruction, buffers: Sequence[Buffer], body: Any) -> PrimFunc:
    out, *inputs = map(whole_region, buffers)
    root = s_tir.SBlock([], inputs if instruction.op else [out, *inputs], [out], "root", body)
    return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root))
