"""Gives canonical names back to their author, in a form that is safe to print as Python."""

import keyword
import re
from collections.abc import Iterable
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import PrimFunc
from search_spaces.task import Task

#: What the exported files themselves define or need.
RESERVED = frozenset(
    {"I", "T", "Axis", "Module", "TASKS", "metadata", "tvm", "s_tir", "sch", "range", "float", "_"}
)
_CANONICAL = re.compile(r"(?<![A-Za-z0-9])(stage|arg|temp)\d+(?![A-Za-z0-9])")


class Identifiers:
    """A supply of Python names, which gives each only once."""

    def __init__(self, taken: Iterable[str] = RESERVED) -> None:
        self._taken = set(taken)

    def new(self, *wishes: str) -> str:
        """The first wish that is free, or else the last with a number."""
        names = [_identifier(wish) for wish in wishes]
        names += [f"{names[-1]}_{number}" for number in range(2, len(self._taken) + 3)]
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name


class AuthorNames:
    """A table from a task's canonical names to those that its author gave.

    TVM names what it adds after what is there, so `temp0_local` becomes `conv_local` too.
    """

    def __init__(self, task: Task) -> None:
        buffers, blocks = Identifiers(), Identifiers(["root"])
        pairs = zip(_buffers(task.func), _buffers(task.original), strict=True)
        self._names = {str(ours.name): buffers.new(str(given.name)) for ours, given in pairs}
        given_names = [str(block.name_hint) for block in _blocks(task.original)]
        for block, name in zip(_blocks(task.func), given_names, strict=True):
            # A block's name is printed as a string, so it need only be plain and unambiguous.
            is_usable = name.isascii() and name.isprintable() and given_names.count(name) == 1
            self._names[block.name_hint] = name if is_usable else blocks.new(name)

    def of(self, canonical: str) -> str:
        return _CANONICAL.sub(lambda match: self._names.get(match[0], match[0]), canonical)

    def restore(self, func: PrimFunc) -> PrimFunc:
        renamed = {var: tirx.Var(self.of(str(var.name)), var.ty) for var in _buffers(func)}
        body = tvm_ffi.structural_map(
            ir.substitute(func.body, renamed),
            (s_tir.SBlock, lambda b: ir.replace_block(b, name_hint=self.of(b.name_hint))),
        )
        params = [renamed[param] for param in func.params]
        return tirx.PrimFunc(params, body, func.ret_type, func.attrs)


def comment(text: str) -> str:
    """`text` on one line, so that it cannot leave a comment."""
    return "".join(char if char.isprintable() else " " for char in text)


def _identifier(wish: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")
    if not name or name[0].isdigit():
        return f"n{name}"
    return f"{name}_" if keyword.iskeyword(name) else name


def _blocks(func: PrimFunc) -> list[Any]:
    return ir.collect(func.body, s_tir.SBlock)


def _buffers(func: PrimFunc) -> list[ir.Buffer]:
    return [*func.params, *(buffer for block in _blocks(func) for buffer in block.alloc_buffers)]
