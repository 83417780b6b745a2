"""Reads the functions of MLIR text, in generic or custom form.

Each build of MLIR reads only the spelling of TOSA that it writes, so none of them can serve here.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from tuner.workloads.tosa.attributes import AttributeParser, TensorType
from tuner.workloads.tosa.tokens import TextError

MODULES, RETURNS = ("module", "builtin.module"), ("return", "func.return")


@dataclass(frozen=True, eq=False)
class Statement:
    """One operation in the text.

    Of an operator that is not known, only the name, the line and the results are read.
    """

    name: str
    line: int
    results: tuple[str, ...]
    operands: tuple[str, ...]
    attributes: Mapping[str, Any]
    types: tuple[TensorType, ...]


@dataclass(frozen=True, eq=False)
class Function:
    """A function in the text, with its parameters and its statements."""

    name: str
    line: int
    parameters: Mapping[str, TensorType]
    attributes: Mapping[str, Any]
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Module:
    """The parsed content of an MLIR file."""

    functions: tuple[Function, ...]
    resources: Mapping[str, Any]


def parse(text: str, known: Container[str]) -> Module:
    """`known` has the operators whose custom form is that of TOSA. Raises TextError."""
    return _Parser(text, known).module()


class _Parser(AttributeParser):
    """A parser of whole modules."""

    def __init__(self, text: str, known: Container[str]) -> None:
        super().__init__(text)
        self._known = known
        self._functions: list[Function] = []
        self._resources: dict[str, Any] = {}

    def module(self) -> Module:
        tokens = self.tokens
        while (token := tokens.next).kind != "end":
            if tokens.accept("{-#"):
                self._read_resources("#-}")
            elif token.kind == "word" and token.text[0] in "#!":
                tokens.take()
                tokens.expect("=")
                self.aliases[token.text] = self.attribute()
            elif token.text.strip('"') in (*MODULES, "func.func"):
                self._statement()
            else:
                raise tokens.expected("a module or a function")
        return Module(tuple(self._functions), self._resources)

    def _read_resources(self, closing: str) -> None:
        for _ in self.tokens.items(closing):
            name = self.tokens.take().text.strip('"')
            self.tokens.expect(":")
            if self.tokens.accept("{"):
                self._read_resources("}")
            else:
                self._resources[name] = self.literal()

    def _statement(self) -> Statement:
        tokens, line = self.tokens, self.tokens.next.line
        results = []
        while tokens.next.kind == "value":
            results.append(tokens.take().text)
            if tokens.accept(":"):
                self.number()
            if not tokens.accept(","):
                tokens.expect("=")
        if tokens.next.kind not in ("word", "string"):
            raise tokens.expected("an operator")
        head = tokens.take()
        name = head.text.strip('"')
        operands: list[str] = []
        attributes: dict[str, Any] = {}
        types: list[TensorType] = []
        if head.kind == "string":
            operands, attributes, types = self._generic(name, line)
        elif name in MODULES or name == "func.func":
            self._custom_scope(name, line)
        elif name == "arith.constant":
            attributes = {"value": self.attribute()}
            types = [getattr(attributes["value"], "type", TensorType(None, "scalar"))]
        elif name in self._known or name in RETURNS:
            operands, attributes, types = self._custom(name)
        elif "." in name:
            self._skip_statement()
        else:
            raise TextError(head.line, f"expected an operator, and found {name[:24]!r}")
        self._skip_location()
        return Statement(name, line, tuple(results), tuple(operands), attributes, tuple(types))

    def _generic(self, name: str, line: int) -> tuple[list[str], dict[str, Any], list[TensorType]]:
        tokens = self.tokens
        attributes: dict[str, Any] = {}
        tokens.expect("(")
        operands = [tokens.expect_kind("value", "an operand") for _ in tokens.items(")")]
        if tokens.accept("<"):
            tokens.expect("{")
            attributes |= self.dictionary()
            tokens.expect(">")
        regions = [self._region({}) for _ in tokens.items(")")] if tokens.accept("(") else []
        if tokens.accept("{"):
            attributes |= self.dictionary()
        tokens.expect(":")
        if name == "func.func" and regions:
            parameters, body = regions[0]
            symbol = given if isinstance(given := attributes.get("sym_name"), str) else ""
            self._functions.append(Function(symbol, line, parameters, attributes, body))
        return operands, attributes, self.signature()

    def _custom(self, name: str) -> tuple[list[str], dict[str, Any], list[TensorType]]:
        tokens, operands = self.tokens, []
        attributes: dict[str, Any] = {}
        while tokens.next.kind == "value":
            operands.append(tokens.take().text)
            if not tokens.accept(","):
                break
        if name in RETURNS:
            for position in range(len(operands)):
                tokens.expect("," if position else ":")
                self.type()
            return operands, {}, []
        while not tokens.accept(":"):
            if tokens.accept("{"):
                attributes |= self.dictionary()
                continue
            # The newest spelling: `stride([1, 1]) rounding_mode<SINGLE_ROUND>`.
            key = tokens.expect_kind("word", "an attribute or ':'")
            closing = ">" if tokens.next.text == "<" else ")"
            tokens.expect("<" if closing == ">" else "(")
            attributes[key] = self.attribute()
            tokens.expect(closing)
        return operands, attributes, self.signature()

    def _custom_scope(self, kind: str, line: int) -> None:
        tokens, name, parameters = self.tokens, "", {}
        while tokens.next.text not in ("(", "{", "attributes"):
            name = tokens.take().text.strip('@"')
        if kind == "func.func":
            parameters = self._parameters()
            if tokens.accept("->"):
                tokens.skip() if tokens.next.text == "(" else self.type()
        attributes = {}
        if tokens.accept("attributes"):
            tokens.expect("{")
            attributes = self.dictionary()
        if kind != "func.func":
            self._region({})
        elif tokens.next.text == "{":
            parameters, body = self._region(parameters)
            self._functions.append(Function(name, line, parameters, attributes, body))

    def _region(
        self, parameters: dict[str, TensorType]
    ) -> tuple[dict[str, TensorType], tuple[Statement, ...]]:
        tokens, body = self.tokens, []
        tokens.expect("{")
        while not tokens.accept("}"):
            if tokens.next.text.startswith("^"):
                tokens.take()
                parameters = self._parameters() if tokens.next.text == "(" else parameters
                tokens.expect(":")
            else:
                body.append(self._statement())
        return parameters, tuple(body)

    def _parameters(self) -> dict[str, TensorType]:
        tokens, parameters = self.tokens, {}
        tokens.expect("(")
        for _ in tokens.items(")"):
            name = tokens.take().text if tokens.next.kind == "value" else ""
            tokens.accept(":")
            parameters[name] = self.type()
            if tokens.next.text == "{":
                tokens.skip()
            self._skip_location()
        return parameters

    def _skip_statement(self) -> None:
        """Up to the next line that is outside its brackets and starts as a statement does."""
        tokens = self.tokens
        while tokens.next.text != "}":
            is_start = tokens.next.kind in ("value", "word", "string")
            if is_start and tokens.next.line > tokens.last.line and tokens.last.text != ",":
                return
            tokens.skip()

    def _skip_location(self) -> None:
        if self.tokens.accept("loc"):
            self.tokens.skip()
