"""Spells one step of a stored trace as a call of `s_tir.Schedule`.

TVM's own printer puts strings between quotes unescaped, so stored text could become code. Here
every value goes through `repr` or `ast`, and every method is looked up on the class.
"""

import ast
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from tuner.errors import ScheduleError
from tuner.schedules.printing.names import Identifiers

_METHODS = {name.replace("_", ""): name for name in vars(s_tir.Schedule) if name[0] != "_"}
_OPERATORS = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "//": ast.FloorDiv, "%": ast.Mod}


@dataclass(frozen=True)
class RandomVariable:
    """A block, loop or sampled value that an earlier step returned, as TVM calls them all."""

    id: str


@dataclass(frozen=True)
class IndexMap:
    """An index map, in the form that `search_spaces.traces` stores."""

    stored: Mapping[str, Any]


@dataclass(frozen=True)
class TraceInstruction:
    """One step of a trace, as a call of a method of `s_tir.Schedule`."""

    method: str
    args: tuple[Any, ...]
    outputs: tuple[RandomVariable, ...]

    @property
    def inputs(self) -> list[RandomVariable]:
        return _handles(self.args)


def read_step(step: list[Any], decision: Any) -> TraceInstruction:
    kind, stored_inputs, attrs, outputs = step
    if kind.lower() not in _METHODS:
        raise ScheduleError(f"the step {kind!r} has no Python form; export with --format trace")
    method, inputs = _METHODS[kind.lower()], [_read_input(value) for value in stored_inputs]
    match method:
        case "split" | "loop_partition":
            args = [inputs[0], inputs[1:], *attrs]
        case "cache_read" | "cache_write":
            args = [inputs[0], *attrs, inputs[1] or None]
        case "annotate" | "reindex_cache_read" | "reindex_cache_write":
            args = [inputs[0], *attrs, inputs[1]]
        case "reindex":
            args = [inputs[0], _buffer(*attrs)]
        case "transform_layout":
            pad_value = attrs[2] and _pad_value(attrs[2])
            args = [inputs[0], _buffer(*attrs[:2]), inputs[1], pad_value, attrs[3]]
        case "transform_block_layout":
            args = [inputs[0], IndexMap(attrs[0])]
        case "get_sblock":
            args = attrs[:1]
        case _:
            args = [*inputs, *attrs, *([] if decision is None else [decision])]
    return TraceInstruction(method, tuple(args), tuple(map(RandomVariable, outputs)))


def spell_call(instruction: TraceInstruction, name_of: Callable[[RandomVariable], str]) -> str:
    """Such as `sch.split(k, [None, 8])`. Optional arguments are named, or left at their default."""
    _, *parameters = inspect.signature(
        getattr(s_tir.Schedule, instruction.method)
    ).parameters.values()
    args = list(instruction.args)
    if parameters and parameters[0].kind is inspect.Parameter.VAR_POSITIONAL:
        count = len(args) - len(parameters) + 1
        parameters[:1] = parameters[:1] * count
    words = []
    for parameter, value in zip(parameters, args, strict=False):
        if isinstance(parameter.default, bool):
            value = bool(value)
        if parameter.default is parameter.empty:
            words.append(_spell(value, name_of))
        elif value != parameter.default:
            words.append(f"{parameter.name}={_spell(value, name_of)}")
    return f"sch.{instruction.method}({', '.join(words)})"


def _read_input(value: Any) -> Any:
    if isinstance(value, list):
        return [_read_input(item) for item in value]
    if isinstance(value, dict):
        is_index_map = value.keys() == {"indices", "results"}
        return IndexMap(value) if is_index_map else {k: _read_input(v) for k, v in value.items()}
    if not isinstance(value, str):
        return value
    if value.startswith('"'):
        return value[1:-1]
    return None if value == "None" else RandomVariable(value)


def _handles(value: Any) -> list[RandomVariable]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [handle for item in value for handle in _handles(item)]
    return [value] if isinstance(value, RandomVariable) else []


def _buffer(index: int, is_written: int) -> tuple[str, int]:
    return "write" if is_written else "read", index


def _pad_value(stored: Mapping[str, Any]) -> Any:
    match stored["results"]:
        case [["const", _, value]]:
            return value
    return IndexMap(stored)


def _spell(value: Any, name_of: Callable[[RandomVariable], str]) -> str:
    match value:
        case RandomVariable():
            return name_of(value)
        case IndexMap(stored):
            fresh = Identifiers()
            names = [fresh.new(name) for name, _ in stored["indices"]]
            results = [_expression(result, names) for result in stored["results"]]
            return f"lambda {', '.join(names)}: {ast.unparse(ast.Tuple(results))}"
        case list():
            return f"[{', '.join(_spell(item, name_of) for item in value)}]"
        case dict():
            return f"{{{', '.join(f'{k!r}: {_spell(v, name_of)}' for k, v in value.items())}}}"
        case float() if not math.isfinite(value):
            return f"float({str(value)!r})"
    return repr(value)


def _expression(tree: list[Any], names: list[str]) -> ast.expr:
    match tree:
        case ["index", position]:
            return ast.Name(names[position])
        case ["const", _, value]:
            return ast.Constant(value)
        case ["cast", dtype, operand]:
            return _script_call("Cast", ast.Constant(dtype), _expression(operand, names))
    operator, left, right = tree[0], _expression(tree[1], names), _expression(tree[2], names)
    if operator in ("min", "max"):
        return _script_call(operator, left, right)
    return ast.BinOp(left, _OPERATORS[operator](), right)


def _script_call(function: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name("T"), function), list(args), [])
