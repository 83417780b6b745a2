"""The kinds of value in a description, each with the checks that need no other value."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema

_UNITS = {"": 1, "b": 1, "kib": 2**10, "mib": 2**20}
_LARGEST_MEMORY = 2**28
_C_WORDS = """
auto break case char const continue default do double else enum extern float for goto if inline int
long register restrict return short signed sizeof static struct switch typedef union unsigned void
volatile while asm typeof bool true false linux unix main NULL offsetof EOF stdin stdout stderr
memcpy memset memcmp memmove strlen printf fprintf snprintf puts putchar remove rename exit abort
abs div free malloc exp log pow sqrt sin cos tan tanh erf floor ceil round trunc fabs fma fmax fmin
"""
#: Generated code keeps these beginnings, and C these endings, for its own names.
_TAKEN = re.compile(r"(?i:sim_|tuner_).*|_.*|.*_t")


class Mistake(ValueError):
    """A fault in the value of `key`, which is a path below the table that found it."""

    def __init__(self, key: str, text: str) -> None:
        super().__init__(text)
        self.key = key


class Table(BaseModel):
    """The base of a description's tables, which are immutable and refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )


def why_not_c_name(name: str) -> str | None:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,62}", name):
        return "is not a C identifier; use up to 63 letters, digits and _, with no digit first"
    if name in _C_WORDS.split() or _TAKEN.fullmatch(name):
        return "is a name that C or the generated code uses; choose another"
    return None


def _c_name(name: str) -> str:
    if reason := why_not_c_name(name):
        raise ValueError(f"{name!r} {reason}")
    return name


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*([0-9][0-9_]{0,15}(?:\.[0-9]{1,9})?)\s*([a-z]*)\s*", value.lower())
    if match and match[2] in ("k", "kb", "m", "mb"):
        meant = f"{match[1]}{match[2][0].upper()}iB"
        raise ValueError(f"{value!r} could count in 1000s or 1024s; write {meant!r} or the bytes")
    if match and match[2] in _UNITS:
        size = float(match[1].replace("_", "")) * _UNITS[match[2]]
        if size.is_integer():
            return int(size)
    raise ValueError(f"{value!r} is not a size; write whole bytes, such as 262144 or '256KiB'")


CName = Annotated[str, AfterValidator(_c_name)]
Size = Annotated[
    int,
    Field(ge=1, le=_LARGEST_MEMORY),
    BeforeValidator(_bytes),
    WithJsonSchema({"type": ["integer", "string"], "examples": [262144, "256KiB"]}),
]
Count = Annotated[int, Field(ge=1, le=2**20)]
Cycles = Annotated[int, Field(ge=0, le=2**30)]
Bits = Annotated[int, Field(ge=0, lt=2**32)]
Rate = Annotated[float, Field(ge=2**-10, le=2**20)]
Role = Literal["input", "weight", "output"]
Dtype = Literal["int8", "uint8", "int16", "uint16", "int32", "int64", "float32", "float64"]


def bytes_of(dtype: str) -> int:
    return int(dtype.lstrip("abcdefghijklmnopqrstuvwxyz") or 8) // 8


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
