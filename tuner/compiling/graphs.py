"""Compiles what can be read of one of Dynamo's graphs, and names what it leaves to PyTorch."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tuner.compiling.modules import reading, traced
from tuner.compiling.partition import split_around, unreadable_operators
from tuner.errors import InputError, ScheduleError
from tuner.system.pytorch import quiet

_log = logging.getLogger("tuner")


def compile_graph(
    graph: Any,
    args: Sequence[Any],
    is_weight: Sequence[bool],
    options: Mapping[str, Any],
    *,
    may_split: bool = True,
) -> Callable[..., Any]:
    """A function like `graph`, for these weights and shapes, or at worst `graph` itself."""
    is_open = [torch.is_tensor(a) and not fixed for a, fixed in zip(args, is_weight, strict=True)]
    frozen, program = _Frozen(graph, args, is_open), None
    with contextlib.ExitStack() as stack:
        try:
            # Copies, since PyTorch's exporter takes one tensor that is given twice for one input.
            program = traced(frozen, [each.detach().clone() for each in frozen.open_of(args)])
            module = stack.enter_context(reading(program, "graph", options))
        except InputError as error:
            function = _in_parts(program, options) if program and may_split else None
            if function is None:
                return _left_to_pytorch(graph, error)
        else:
            try:
                function = module.compile()
            except ScheduleError as error:
                return _left_to_pytorch(graph, error)
    return lambda *args: function(*frozen.open_of(args))


def _in_parts(program: Any, options: Mapping[str, Any]) -> Callable[..., Any] | None:
    """None unless some of its operators are to blame."""
    with quiet():
        functional = program.run_decompositions({}).module(check_guards=False)
    if not (unreadable := unreadable_operators(functional)):
        return None
    names = sorted({str(node.target) for node in unreadable})
    _log.warning("tuner cannot read %s, and leaves that to PyTorch", ", ".join(names))
    compile_part = functools.partial(compile_graph, options=options, may_split=False)
    return split_around(functional, unreadable, compile_part)


def _left_to_pytorch(graph: Any, error: Exception) -> Any:
    """The error's fix is left out, since it is for those who would otherwise get nothing."""
    _log.warning("tuner leaves a graph to PyTorch: %s", str(error).rpartition("; ")[0] or error)
    return graph


class _Frozen(torch.nn.Module):
    """A graph with its weights and numbers filled in, which takes only the other tensors."""

    def __init__(self, graph: Any, args: Sequence[Any], is_open: Sequence[bool]) -> None:
        super().__init__()
        self.graph = graph
        self._open = [position for position, each in enumerate(is_open) if each]
        self._numbers = [None if torch.is_tensor(arg) else arg for arg in args]
        for position, arg in enumerate(args):
            if torch.is_tensor(arg) and not is_open[position]:
                self.register_buffer(f"weight{position}", arg.detach())

    def open_of(self, args: Sequence[Any]) -> list[Any]:
        return [args[position] for position in self._open]

    def forward(self, *inputs: Any) -> Any:
        given = dict(zip(self._open, inputs, strict=True))
        return self.graph(
            *(
                given[i] if i in given else getattr(self, f"weight{i}", number)
                for i, number in enumerate(self._numbers)
            )
        )
