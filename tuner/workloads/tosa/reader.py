"""Reads a TOSA model from MLIR text."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import webencodings

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.errors import InputError
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Malformed, Unsupported, require
from tuner.graph.formulas import new_buffer
from tuner.graph.memory import check_fits_memory
from tuner.graph.operator_graph import OperatorGraph
from tuner.workloads.dims import check_dims_match
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.refusals import check_not_mislabelled, unsupported_operators
from tuner.workloads.tosa import elementwise_ops, layer_ops, movement
from tuner.workloads.tosa.attributes import DTYPES, Elements
from tuner.workloads.tosa.operation import Converter, TosaOperation
from tuner.workloads.tosa.parser import RETURNS, Function, Module, Statement, parse
from tuner.workloads.tosa.tokens import TextError

CONSTANTS = ("tosa.const", "tosa.const_shape", "arith.constant")
CONVERTERS: dict[str, Converter] = {
    f"tosa.{name}": convert
    for family in (elementwise_ops, layer_ops, movement)
    for name, convert in family.CONVERTERS.items()
} | {"builtin.unrealized_conversion_cast": elementwise_ops.CONVERTERS["cast"]}
KNOWN = {*CONSTANTS, *CONVERTERS, *RETURNS}


def read(file: WorkloadFile) -> OperatorGraph:
    try:
        module = parse(_text_of(file.path), {name for name in KNOWN if name.startswith("tosa.")})
        return _TosaReader(file, module).graph()
    except TextError as error:
        fix = "check --dim, or convert" if file.dims else "correct it, or convert"
        raise InputError(f"{file.path}, {error}; {fix} the model again") from None


def _text_of(path: Path) -> str:
    content = path.read_bytes()
    text_path = path.with_suffix(".mlir")
    while text_path.exists():  # the command must not overwrite anything
        text_path = text_path.with_suffix(".txt.mlir")
    files = f"{shlex.quote(str(path))} -o {shlex.quote(str(text_path))}"
    for signature, offset, kind, command in (
        (b"ML\xefR", 0, "MLIR bytecode", "tosa-opt"),
        (b"TOSA", 4, "a TOSA flatbuffer", "tosa-translate --deserialize"),
    ):
        if content.startswith(signature, offset) and b"\0" in content[:64]:
            raise InputError(
                f"{path} is {kind}, and only MLIR text is read; convert it with: "
                f"{command} {files} (from pip install tosa-tools)"
            )
    check_not_mislabelled(path, "MLIR text")
    text, _ = webencodings.decode(content, "utf-8")
    if "\0" in text[:4096]:
        raise InputError(f"{path} is not MLIR text; write the model with the converter's --text")
    # Editors on Windows and the web leave these behind.
    for odd, plain in (("\r\n", "\n"), ("\r", "\n"), ("\xa0", " ")):
        text = text.replace(odd, plain)
    return text.rstrip("\x1a")


class _TosaReader:
    """The reader of a module's entry function."""

    def __init__(self, file: WorkloadFile, module: Module) -> None:
        self._file, self._resources = file, module.resources
        self._function = _entry_of(module, file.path)
        self._builder = GraphBuilder()
        # The result of an operator that was refused is None.
        self._values: dict[str, Buffer | None] = {}
        self._refused: list[str] = []

    def graph(self) -> OperatorGraph:
        function = self._function
        if not function.body or function.body[-1].name not in RETURNS:
            raise TextError(function.line, f"function {function.name} does not end in a return")
        *body, last = function.body
        self._add_inputs()
        for statement in body:
            results = dict.fromkeys(statement.results, self._result_of(statement))
            self._values |= results
            made = {name: value for name, value in results.items() if value is not None}
            self._builder.label(f"{statement.name} (line {statement.line})", made)
        if self._refused:
            raise self._refusal()
        outputs = self._operands_of(last)
        names = self._names("outputs", [f"out{i}" for i in range(len(outputs))])
        return self._builder.finish(list(zip(names, outputs, strict=True)))

    def _add_inputs(self) -> None:
        """An open first axis is the batch. Another is called after its input and axis."""
        parameters, dims = self._function.parameters, self._file.dims
        names = self._names("inputs", [name.removeprefix("%") for name in parameters])
        shapes: list[list[int | str]] = []
        for name, kind in zip(names, parameters.values(), strict=True):
            if kind.shape is None or 0 in kind.shape or kind.dtype not in DTYPES.values():
                fault = f"input {name} is not a tensor of integers or f32 with a known rank"
                raise TextError(self._function.line, fault)
            shapes.append(
                [n or (f"{name}.{i}" if i else "batch") for i, n in enumerate(kind.shape)]
            )
        symbols = [size for shape in shapes for size in shape if isinstance(size, str)]
        dims = {"batch": 1, **dims} if "batch" in symbols else dims
        check_dims_match(str(self._file.path), symbols, dims)
        for (value, kind), name, shape in zip(parameters.items(), names, shapes, strict=True):
            sizes = [dims[size] if isinstance(size, str) else size for size in shape]
            self._values[value] = self._builder.input(name, sizes, kind.dtype)

    def _names(self, side: str, defaults: list[str]) -> list[str]:
        entry: Any = self._function.attributes.get("tf.entry_function")
        listed = entry.get(side) if isinstance(entry, dict) else None
        names = listed.split(",") if isinstance(listed, str) else []
        return names if len(set(names)) == len(defaults) == len(names) and all(names) else defaults

    def _result_of(self, statement: Statement) -> Buffer | None:
        if statement.name not in KNOWN or statement.name in RETURNS:
            self._refused.append(statement.name)
            return self._stand_in(statement)
        operands = self._operands_of(statement)
        if any(operand is None for operand in operands):
            return self._stand_in(statement)
        try:
            require(len(statement.results) == len(statement.types) == 1, "it needs one result")
            if (dtype := statement.types[0].dtype) not in DTYPES.values():
                raise Unsupported(f"on {dtype}")
            if statement.name in CONSTANTS:
                return self._constant(statement)
            result = CONVERTERS[statement.name](TosaOperation(self._builder, statement, operands))
            _check_declared(result, statement)
        except Unsupported as form:
            self._refused.append(f"{statement.name} ({form})")
            return self._stand_in(statement)
        except Malformed as fault:
            if self._refused:
                return None
            raise TextError(statement.line, f"{statement.name} is not valid: {fault}") from None
        return result

    def _operands_of(self, statement: Statement) -> Sequence[Buffer]:
        names = [operand.partition("#")[0] for operand in statement.operands]
        if missing := [name for name in names if name not in self._values]:
            raise TextError(statement.line, f"nothing before it makes {missing[0]}")
        return [self._values[name] for name in names]

    def _constant(self, statement: Statement) -> Buffer:
        attributes: Mapping[str, Any] = statement.attributes
        elements = attributes.get("values", attributes.get("value"))
        if not isinstance(elements, Elements) or elements.type.dtype != statement.types[0].dtype:
            raise Malformed("it has no dense values of its own type")
        array = elements.array(self._resources)
        what = f"{self._file.path}, line {statement.line}: the constant"
        check_fits_memory(what, [new_buffer("constant", array.shape, str(array.dtype))])
        return self._builder.constant(array)

    def _stand_in(self, statement: Statement) -> Buffer | None:
        """Reading goes on after an unsupported operator, so that one message names them all."""
        kind = statement.types[0] if len(statement.types) == 1 else None
        if not kind or not kind.shape or kind.dtype not in DTYPES.values():
            return None
        if "const" in statement.name:
            return None
        shape = [size or self._file.dims.get("batch", 1) for size in kind.shape]
        return self._builder.input("unread", shape, kind.dtype)

    def _refusal(self) -> InputError:
        path, body = self._file.path, self._function.body
        left = [statement for statement in body if statement.name.startswith("tfl.")]
        if not left:
            return unsupported_operators(str(path), self._refused)
        return InputError(
            f"{path} has unsupported operators: {', '.join(sorted(set(self._refused)))}; the "
            f"converter left TFLite operators in it (from line {left[0].line}), so give the "
            ".tflite file itself"
        )


def _entry_of(module: Module, path: Path) -> Function:
    named = [function for function in module.functions if function.name == "main"]
    if len(found := named or module.functions) != 1:
        count = len(module.functions) or "no"
        raise InputError(f"{path} has {count} functions; it needs one, or one that is called main")
    return found[0]


def _check_declared(result: Buffer, statement: Statement) -> None:
    shape, declared = ir.shape_of(result), statement.types[0]
    sizes = shape if declared.shape is None else declared.shape
    fits = len(sizes) == len(shape) and all(
        n in (None, m) for n, m in zip(sizes, shape, strict=True)
    )
    fault = f"it makes {ir.dtype_of(result)} {list(shape)}, which is not the type that it declares"
    require(fits and ir.dtype_of(result) == declared.dtype, fault)
