"""Reads an op spec such as `matmul:m=64,n=64,k=64`, without TVM."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, TypeAlias

from search_spaces.sizes import SizeRange, bounds_of, is_ranged, ranges_in
from tuner.errors import InputError

LARGEST_SIZE = 2**31 - 1
CHOICES = {"dtype": ("float32", "int8"), "layout": ("nchw", "nhwc")}
RANGED_KEYS = {"matmul": ("m", "n", "k", "batch"), "conv2d": ("n", "h", "w"), "add": ("m", "n")}
SWITCHES = {"0": False, "1": True, "false": False, "true": True}
OTHER_SPELLINGS = {"fp32": "float32", "f32": "float32", "i8": "int8", "gemm": "matmul"}


@dataclass(frozen=True)
class MatmulSpec:
    """A matrix product, as its spec gives it."""

    m: int
    n: int
    k: int
    batch: int = 1
    bias: bool = False
    relu: bool = False
    const_b: bool = True
    dtype: str = "float32"


@dataclass(frozen=True)
class Conv2dSpec:
    """A convolution, as its spec gives it."""

    c: int
    h: int
    w: int
    k: int
    r: int
    n: int = 1
    s: int | None = None
    stride: int = 1
    pad: int = 0
    dilation: int = 1
    groups: int = 1
    layout: str = "nchw"
    bias: bool = False
    relu: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if self.s == self.r:
            object.__setattr__(self, "s", None)
        for key, channels in (("c", self.c), ("k", self.k)):
            if channels % self.groups:
                raise InputError(
                    f"conv2d: groups={self.groups} does not divide {key}={channels}; "
                    "choose a number that divides both c and k"
                )
        smallest = bounds_of(self.h)[0], bounds_of(self.w)[0]
        for key, size, taps in zip("hw", smallest, self.window, strict=True):
            reach = (taps - 1) * self.dilation + 1
            if reach > size + 2 * self.pad:
                raise InputError(
                    f"conv2d: the window spans {reach}, more than {key}={size} with "
                    f"pad={self.pad}; make the window smaller, or raise {key} or pad"
                )

    @property
    def window(self) -> tuple[int, int]:
        return self.r, self.s or self.r


@dataclass(frozen=True)
class AddSpec:
    """An elementwise sum, as its spec gives it."""

    m: int
    n: int
    dtype: str = "float32"


Spec: TypeAlias = MatmulSpec | Conv2dSpec | AddSpec
OPS: dict[str, type[Spec]] = {"matmul": MatmulSpec, "conv2d": Conv2dSpec, "add": AddSpec}


def parse_spec(text: str, sizes: Mapping[str, int] | None = None) -> Spec:
    """A value may name one of `sizes`, and a range among them replaces the key of its name."""
    named = {name.lower(): size for name, size in (sizes or {}).items()}
    op, _, settings = unicodedata.normalize("NFKC", text).lower().partition(":")
    op = op.strip()
    if op not in OPS:
        raise InputError(f"unknown op {op!r}; {suggestion(op, OPS)}")
    fields = {field.name: field for field in dataclasses.fields(OPS[op])}
    values: dict[str, Any] = {}
    # A space parts two settings as a comma does, so that `m=1 6` is never read as 16.
    for setting in re.findall(r"[^,\s]+", re.sub(r"\s*=\s*", "=", settings)):
        key, equals, value = setting.partition("=")
        if not equals or not key:
            raise InputError(f"{op}: {setting!r} is not a setting; write KEY=VALUE, as in n=64")
        if key not in fields:
            raise InputError(f"{op}: unknown key {key!r}; {suggestion(key, fields)}")
        if key in values:
            raise InputError(f"{op}: {key} is given twice; keep one")
        is_named = value in named and key in RANGED_KEYS[op]
        if is_named and len(alike := [n for n in sizes or () if n.lower() == value]) > 1:
            raise InputError(f"{op}: a spec cannot tell {' from '.join(alike)}; rename one size")
        values[key] = named[value] if is_named else _parse_value(op, fields[key], value)
    values |= {
        key: size
        for key, size in named.items()
        if key in fields and is_ranged(size) and size not in values.values()
    }
    for key, value in values.items():
        if is_ranged(value) and key not in RANGED_KEYS[op]:
            raise InputError(
                f"{op}: {key} cannot be a range, as only {', '.join(RANGED_KEYS[op])} can; "
                "give it one size"
            )
    required = [key for key, field in fields.items() if field.default is MISSING]
    if missing := [key for key in required if key not in values]:
        example = ",".join(f"{key}={values.get(key, 'N')}" for key in required)
        raise InputError(f"{op}: no value for {', '.join(missing)}; write {op}:{example}")
    return OPS[op](**values)


def spell(spec: Spec) -> str:
    """The one spelling of a spec: keys in a fixed order, and defaults left out."""
    op = next(name for name, kind in OPS.items() if isinstance(spec, kind))
    settings, named = [], []
    for field in dataclasses.fields(spec):
        value = getattr(spec, field.name)
        if isinstance(value, SizeRange) and value.name == field.name:
            value = f"{value.low}..{value.high}"
        named.append(value)
        if value != field.default:
            settings.append(f"{field.name}={int(value) if isinstance(value, bool) else value}")
    ranges = ", ".join(f"{size.name}={size.low}..{size.high}" for size in ranges_in(named))
    return f"{op}:{','.join(settings)}{f' ({ranges})' if ranges else ''}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a word that is not among the choices."""
    known = list(choices)
    starts = [choice for choice in known if len(choice) > 2 and word.startswith(choice)]
    close = starts or difflib.get_close_matches(OTHER_SPELLINGS.get(word, word), known, n=1)
    # float16 is not a slip for float32.
    close = [name for name in close if word in OTHER_SPELLINGS or not _differ_in_digits(word, name)]
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"


def _differ_in_digits(first: str, second: str) -> bool:
    digits = [re.findall(r"\d+", word) for word in (first, second)]
    return all(digits) and digits[0] != digits[1]


def _parse_value(op: str, field: dataclasses.Field[Any], text: str) -> bool | int | str:
    key = field.name
    if key in CHOICES:
        if text not in CHOICES[key]:
            raise InputError(f"{op}: unknown {key} {text!r}; {suggestion(text, CHOICES[key])}")
        return text
    if field.type is bool:
        if text not in SWITCHES:
            raise InputError(f"{op}: {key}={text} is neither on nor off; write {key}=1 or {key}=0")
        return SWITCHES[text]
    if ends := re.fullmatch(r"([0-9]{1,30})\.\.([0-9]{1,30})", text):
        low, high = map(int, ends.groups())
        if low > high or high > LARGEST_SIZE:
            raise InputError(
                f"{op}: {key}={text} is not a range; write LOW..HIGH, as in {key}=1..8"
            )
        if low < high:
            return SizeRange(key, low, high)
        text = str(low)
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", text):
        is_span = re.match(r"[0-9]*\.\.|[0-9]+[-:]", text)
        fix = f"a range as in {key}=1..8" if is_span else f"digits, as in {key}=3"
        raise InputError(f"{op}: {key}={text} is not a whole number; write {fix}")
    least = 0 if key == "pad" else 1
    if not least <= int(text) <= LARGEST_SIZE:
        raise InputError(f"{op}: {key}={text} is out of range; use {least} to {LARGEST_SIZE}")
    return int(text)
