"""A task: one function to schedule, under names that do not depend on who wrote it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import PrimFunc
from search_spaces.stages import Stage, read_stages


@dataclass(frozen=True, eq=False)
class Task:
    """A PrimFunc of static shapes, and the positions of the parameters that are constants.

    Traces find blocks by name, so spaces schedule `func`, whose blocks are called `stage0`,
    `stage1` and so on. `original` is the same function under its author's names.
    """

    original: PrimFunc
    constants: frozenset[int] = frozenset()

    @classmethod
    def of(cls, func: PrimFunc, constants: Iterable[int] = ()) -> "Task":
        return cls(func, frozenset(constants))

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached values below refer to each other's variables, which pickling would separate.
        return Task, (self.original, self.constants)

    @cached_property
    def func(self) -> PrimFunc:
        return _with_canonical_names(self.original)

    @cached_property
    def block_names(self) -> Mapping[str, str]:
        """From the author's name of each block to its name in `func`."""
        before, after = (ir.collect(f.body, s_tir.SBlock) for f in (self.original, self.func))
        return {old.name_hint: new.name_hint for old, new in zip(before, after, strict=True)}

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """Positions of the parameters that the function writes."""
        written = {store.buffer for store in ir.collect(self.func.body, tirx.BufferStore)}
        for block in ir.collect(self.func.body, s_tir.SBlock):
            written.update(region.source for region in block.writes)
        return tuple(i for i, param in enumerate(self.func.params) if param in written)

    @property
    def inputs(self) -> tuple[int, ...]:
        """Positions of the other parameters, the constants among them."""
        return tuple(i for i in range(len(self.func.params)) if i not in self.outputs)

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        """Raises NotApplicable if the function is not a plain list of stages."""
        try:
            return read_stages(self.func)
        except NotApplicable:
            read_stages(self.original)  # the same refusal, in the author's names
            raise


class RewrittenTask(Task):
    """A task as a variant has rewritten it. Its blocks keep their names, for traces to find."""

    def __reduce__(self) -> tuple[Any, ...]:
        return RewrittenTask, (self.original, self.constants)

    @cached_property
    def func(self) -> PrimFunc:
        return self.original


def _with_canonical_names(func: PrimFunc) -> PrimFunc:
    # Buffers are renamed too, because TVM names the blocks that it adds after them.
    names = {param: f"arg{i}" for i, param in enumerate(func.params)}
    blocks = ir.collect(func.body, s_tir.SBlock)
    allocated = [buffer for block in blocks for buffer in block.alloc_buffers]
    names |= {buffer: f"temp{i}" for i, buffer in enumerate(allocated)}
    renamed = {var: tirx.Var(name, var.ty) for var, name in names.items()}
    numbers = itertools.count()
    has_root = isinstance(func.body, s_tir.SBlockRealize)

    def rename(block: Any) -> Any:
        number = next(numbers)
        is_root = has_root and number == len(blocks) - 1
        return ir.replace_block(block, name_hint="root" if is_root else f"stage{number}")

    body = tvm_ffi.structural_map(ir.substitute(func.body, renamed), (s_tir.SBlock, rename))
    params = [renamed[param] for param in func.params]
    return tirx.PrimFunc(params, body, func.ret_type, func.attrs).with_attr("global_symbol", "main")
