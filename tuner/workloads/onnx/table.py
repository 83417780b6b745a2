"""The table of converters, by domain and operator. The files of `converters/` fill it.

A converter takes the node, and the node's attributes as keyword arguments with their defaults:

    @converter("LeakyRelu")
    def _leaky_relu(node: OnnxNode, *, alpha: float = 0.01) -> Buffer: ...

An attribute that it has no parameter for is refused by name, so none is ever ignored in silence.
It returns a value, or a tuple with one for each output. It raises Unsupported for a valid form
that cannot be computed, and Malformed for one that is not valid.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from tuner.graph.errors import Unsupported, require

Converter: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Converter)

#: The domain of onnxruntime's own operators. The standard domain is "".
MICROSOFT = "com.microsoft"
CONVERTERS: dict[tuple[str, str], Converter] = {}


def converter(*operators: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Enters a function in the table, for each of the operators."""

    def enter(function: _Function) -> _Function:
        CONVERTERS.update({(domain, operator): function for operator in operators})
        return function

    return enter


def standard(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def check_attributes(convert: Converter, attributes: Mapping[str, Any]) -> None:
    known, required = _attributes_of(convert)
    if known is not None and (unknown := sorted(attributes.keys() - known)):
        raise Unsupported(f"with the attribute {unknown[0]}")
    missing = sorted(required - attributes.keys())
    require(not missing, f"it lacks the attribute {' and '.join(missing)}")


@functools.cache
def _attributes_of(convert: Converter) -> tuple[set[str] | None, set[str]]:
    """Those that a converter knows, or None if it takes any, and those that it needs."""
    parameters = list(inspect.signature(convert).parameters.values())[1:]
    named = [each for each in parameters if each.kind != each.VAR_KEYWORD]
    known = {each.name for each in named} if len(named) == len(parameters) else None
    return known, {each.name for each in named if each.default is each.empty}
