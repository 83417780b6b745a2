"""The back end of `torch.compile(model, backend="tuner", options={...})`.

Dynamo passes a model's weights as inputs, and one graph serves every instance of a class. A library
holds its weights, so each graph keeps a library for each set of weights and shapes that it meets.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from tuner.compiling.compiler import check_options
from tuner.compiling.gradients import WithGradients, requires_grad
from tuner.compiling.graphs import compile_graph

_log = logging.getLogger("tuner")
#: Each may need a tuning, so further sets of weights or shapes are left to PyTorch.
MOST_VARIANTS = 8


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are those of `tuner.compile`. A `mode` is for PyTorch's own back end."""
    check_options(options or {})
    is_weight = [
        isinstance(each, torch.nn.Parameter) or hasattr(each, "_dynamo_static_input_type")
        for each in example_inputs
    ]
    return TunedGraph(graph, is_weight, options or {})


class TunedGraph:
    """A graph that is compiled when it is first called with some weights and shapes."""

    def __init__(self, graph: Any, is_weight: Sequence[bool], options: Mapping[str, Any]) -> None:
        self._graph, self._is_weight, self._options = graph, is_weight, options
        # With each function its weights, so that no other tensor comes to have their identity.
        self._variants: dict[Hashable, tuple[Callable[..., Any], Sequence[Any]]] = {}
        self._versions: dict[tuple[int, ...], list[Hashable]] = {}
        self._is_closed = False
        self._compiling = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        key = tuple(map(_identity, args, self._is_weight))
        needs_gradients = torch.is_grad_enabled() and any(map(requires_grad, args))
        if key not in self._variants and not self._add_variant(key, args, needs_gradients):
            return self._graph(*args)
        function = self._variants[key][0]
        if needs_gradients and function is not self._graph:
            return WithGradients.apply(function, self._graph, *args)
        return function(*args)

    def _add_variant(
        self, key: tuple[Hashable, ...], args: Sequence[Any], needs_gradients: bool
    ) -> bool:
        weights = [arg for arg, is_weight in zip(args, self._is_weight, strict=True) if is_weight]
        with self._compiling:
            if key in self._variants or self._is_closed:
                return key in self._variants
            versions = [
                part for part, is_weight in zip(key, self._is_weight, strict=True) if is_weight
            ]
            known = self._versions.setdefault(tuple(map(id, weights)), versions)
            if known != versions and needs_gradients:
                return self._close("its weights are being trained")
            if len(self._variants) == MOST_VARIANTS:
                return self._close(
                    f"it has met more than {MOST_VARIANTS} sets of shapes or weights"
                )
            self._variants[key] = (
                compile_graph(self._graph, args, self._is_weight, self._options),
                weights,
            )
        return True

    def _close(self, reason: str) -> bool:
        _log.warning("tuner leaves new calls of a graph to PyTorch, because %s", reason)
        self._is_closed = True
        return False


def _identity(arg: Any, is_weight: bool) -> Hashable:
    """What a library depends on. A weight's version counts the changes made to it in place."""
    if is_weight:
        return id(arg), arg.data_ptr(), 0 if arg.is_inference() else arg._version
    return arg.shape if torch.is_tensor(arg) else arg
