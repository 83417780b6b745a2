"""Reads the types and the attributes of MLIR text. Those that TOSA does not use are skipped."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.graph.integer.scales import Array
from tuner.workloads.tosa.tokens import TextError, Tokens

LARGEST_RANK = 8
DTYPES = {"i1": "bool", "f32": "float32", "index": "int64"} | {
    f"{prefix}{bits}": f"{kind}{bits}"
    for prefix, kind in (("i", "int"), ("si", "int"), ("u", "uint"), ("ui", "uint"))
    for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class TensorType:
    """An open size is None, and so is an open rank. A type that NumPy lacks keeps MLIR's name."""

    shape: tuple[int | None, ...] | None
    dtype: str


@dataclass(frozen=True, eq=False)
class Elements:
    """A tensor's literal: numbers, bytes in hexadecimal, or the name of a resource."""

    type: TensorType
    line: int
    content: Any
    resource: str | None = None

    def array(self, resources: Mapping[str, Any]) -> Array:
        shape = [-1 if n is None else n for n in self.type.shape or ()]
        if self.type.shape is None or min(shape, default=0) < 0:
            raise TextError(self.line, "a constant has an open size")
        try:
            values = self._values(resources)
        except (ValueError, OverflowError, TypeError):
            raise TextError(self.line, f"a constant's values are not {self.type.dtype}") from None
        if values.size == 1 and math.prod(shape) < 2**40:
            return np.broadcast_to(values.reshape(()), shape)
        if values.size != math.prod(shape) or (values.ndim > 1 and list(values.shape) != shape):
            raise TextError(self.line, f"a constant has {values.size} values for the shape {shape}")
        return values.reshape(shape)

    def _values(self, resources: Mapping[str, Any]) -> Array:
        dtype, content = np.dtype(self.type.dtype), self.content
        if self.resource is not None:
            if not isinstance(content := resources.get(self.resource), str):
                raise TextError(self.line, f"the weights {self.resource} are not in the file")
            content = "0x" + content[10:]  # after the alignment
        if isinstance(content, str):
            return np.frombuffer(bytes.fromhex(content.removeprefix("0x")), dtype)
        if dtype.kind == "f":
            return np.vectorize(as_float, otypes=[dtype])(np.array(content, object))
        values = np.array(content)
        # A signless integer may be written with either sign.
        bits = 8 * dtype.itemsize
        if values.size and (
            values.dtype.kind not in "iub"
            or not -(2 ** (bits - 1)) <= int(values.min()) <= int(values.max()) < 2**bits
        ):
            raise ValueError
        return values.astype(dtype)


class Bits(int):
    """A number in hexadecimal, which is how infinities and NaNs are written."""


def as_float(number: float) -> float:
    return float(np.uint32(number % 2**32).view(np.float32) if isinstance(number, Bits) else number)


class AttributeParser:
    """A parser of MLIR's attributes and types."""

    def __init__(self, text: str) -> None:
        self.tokens = Tokens(text)
        self.aliases: dict[str, Any] = {}

    def dictionary(self, assignment: str = "=", closing: str = "}") -> dict[str, Any]:
        """After its opening bracket."""
        entries = {}
        for _ in self.tokens.items(closing):
            if self.tokens.next.kind not in ("word", "string"):
                raise self.tokens.expected("the name of an attribute")
            name = self.tokens.take().text.strip('"')
            entries[name] = self.attribute() if self.tokens.accept(assignment) else True
        return entries

    def attribute(self) -> Any:
        tokens, token = self.tokens, self.tokens.next
        if token.kind in ("number", "string"):
            value = self.literal()
            if tokens.accept(":"):
                self.type()
            return value
        if tokens.accept("["):
            return [self.attribute() for _ in tokens.items("]")]
        if tokens.accept("{"):
            return self.dictionary()
        if token.text == "(":
            return self.signature()
        if token.kind == "tensor" or token.text.startswith("!"):
            return self.type()
        if token.text in ("true", "false"):
            return self.literal()
        if token.text in ("dense", "dense_resource"):
            return self._elements()
        if tokens.accept("array"):
            tokens.expect("<")
            tokens.expect_kind("word", "a type")
            tokens.accept(":")
            return [self.literal() for _ in tokens.items(">")]
        return self._named()

    def literal(self) -> Any:
        tokens, token = self.tokens, self.tokens.next
        if tokens.accept("["):
            return [self.literal() for _ in tokens.items("]")]
        if token.kind == "string":
            return tokens.take().text[1:-1]
        if tokens.accept("true") or tokens.accept("false"):
            return token.text == "true"
        return self.number()

    def number(self) -> float:
        text = self.tokens.expect_kind("number", "a number")
        if len(text) > 64:
            raise TextError(self.tokens.last.line, "a number is too long")
        if "x" in text:
            return Bits(text, 16)
        return int(text) if text.lstrip("+-").isdigit() else float(text)

    def signature(self) -> list[TensorType]:
        """The results of `(operands) -> results`, or a single type."""
        types = self._types()
        return self._types() if self.tokens.accept("->") else types

    def type(self) -> TensorType:
        tokens = self.tokens
        if tokens.next.kind != "tensor":
            return self._element_type(None)
        head = tokens.take()
        sizes = re.findall(r"\d+|[?*]", head.text)
        if len(sizes) > LARGEST_RANK or any(len(size) > 12 for size in sizes):
            raise TextError(head.line, f"a tensor is too large, or has over {LARGEST_RANK} axes")
        shape = None if "*" in sizes else tuple(None if n == "?" else int(n) for n in sizes)
        dtype = self._element_type(shape).dtype
        if tokens.accept(","):
            self.attribute()
        tokens.expect(">")
        return TensorType(shape, dtype)

    def _types(self) -> list[TensorType]:
        if self.tokens.accept("("):
            return [self.type() for _ in self.tokens.items(")")]
        return [self.type()]

    def _element_type(self, shape: tuple[int | None, ...] | None) -> TensorType:
        name = self.tokens.expect_kind("word", "a type")
        if isinstance(alias := self.aliases.get(name), TensorType):
            return alias
        if name == "!quant.uniform":
            return TensorType(None, self._storage_of_quantized(shape))
        if self.tokens.next.text == "<":
            self.tokens.skip()
        return TensorType(None, "int64" if name == "!tosa.shape" else DTYPES.get(name, name))

    def _storage_of_quantized(self, shape: tuple[int | None, ...] | None) -> str:
        """TOSA computes on the stored integers, so the scales are only checked."""
        tokens, axis = self.tokens, None
        tokens.expect("<")
        storage = tokens.expect_kind("word", "a storage type")
        if tokens.next.text == "<":
            tokens.skip()
        tokens.expect(":")
        tokens.expect_kind("word", "a float type")
        if tokens.accept(":"):
            axis = int(min(max(self.number(), -LARGEST_RANK), LARGEST_RANK))
        tokens.expect(",")
        channels = tokens.items("}") if tokens.accept("{") else [None]
        pairs = [(self.number(), self.number() if tokens.accept(":") else 0) for _ in channels]
        tokens.expect(">")
        dtype = DTYPES.get(storage, storage)
        limits = np.iinfo(dtype if "int" in dtype else "int64")
        if not all(0 < scale < math.inf for scale, _ in pairs):
            fault = "a scale that is not a positive number"
        elif not all(limits.min <= zero <= limits.max for _, zero in pairs):
            fault = f"a zero point outside {dtype}"
        elif shape and axis is not None and shape[axis : axis + 1] not in ((len(pairs),), (None,)):
            fault = f"{len(pairs)} scales, which is not the size of axis {axis}"
        else:
            return dtype
        raise TextError(tokens.last.line, f"a quantized type has {fault}")

    def _elements(self) -> Elements:
        tokens, head = self.tokens, self.tokens.take()
        content, resource = [], None
        tokens.expect("<")
        if head.text == "dense_resource":
            resource = tokens.take().text.strip('"')
        elif tokens.next.text != ">":
            content = self.literal()
        tokens.expect(">")
        tokens.expect(":")
        return Elements(self.type(), head.line, content, resource)

    def _named(self) -> Any:
        """An alias, a case of an enumeration, or a dialect's attribute."""
        tokens = self.tokens
        name = tokens.expect_kind("word", "an attribute")
        if name.startswith("#tosa.") and name.endswith("_quant") and tokens.accept("<"):
            return self.dictionary(closing=">")
        if name.startswith("#tosa") and tokens.accept("<"):
            depth, case = tokens.next.depth, name
            while not (tokens.next.text == ">" and tokens.next.depth == depth):
                case = tokens.take().text
            tokens.take()
            return case
        if tokens.next.text in ("<", "("):
            tokens.skip()
        return self.aliases.get(name, name)
