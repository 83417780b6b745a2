"""What an exported library says of itself. It is read from the file's bytes, so no code runs."""

import json
import mmap
import platform
import struct
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import IO, Any

from tuner.errors import InputError

#: Format 1 runs on TVM's runtime, and 2 carries its own.
FORMAT = 2
#: Bytes at which every array that a library makes or plans begins.
ALIGNMENT = 64
_MARKER = b"\0schedule-tuner manifest\0"
_ELF_HEADER = struct.Struct("<4s36xQ10xHH2x")


class CallStatus(IntEnum):
    """What a library's functions return."""

    OK = 0
    ERROR_SIZE = 1
    ERROR_MEMORY = 2
    ERROR_CPU = 3
    ERROR_ARGUMENT = 4
    ERROR_KERNEL = 5

    @property
    def text(self) -> str:
        return (
            "The call succeeded.",
            "A size is outside the range that was exported.",
            "Memory could not be allocated, or the caller gave too little.",
            "This CPU lacks instructions that the library uses.",
            "An array is NULL or not aligned to its element, or threads is negative.",
            "A kernel failed.",
        )[self]


@dataclass(frozen=True)
class SizeSpec:
    """A size that each call gives, with its least and its greatest value."""

    name: str
    low: int
    high: int


@dataclass(frozen=True)
class ArraySpec:
    """The name, shape and element type of one input or output.

    An extent that depends on the library's sizes is their formula, such as `past+seq`.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: str


@dataclass(frozen=True)
class CacheSpec:
    """The positions of an input and of the output that only extends it, and the axis that grows."""

    input: int
    output: int
    axis: int


@dataclass(frozen=True)
class Manifest:
    """The description that an exported library carries of itself.

    `{symbol}_prepare(state, *inputs)` fills the state, and `{symbol}_run(state, *sizes, *inputs,
    *outputs)` reads it. `bindable` and `prepare_reads` are positions among the inputs. With
    `caches`, `{symbol}_run_in_place` takes each one's buffer for its input, and leaves out its
    output.
    """

    symbol: str
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    bindable: tuple[int, ...]
    prepare_reads: tuple[int, ...]
    state_bytes: int
    target: str
    architecture: str
    cpu_flags: tuple[str, ...]
    threads: int
    sizes: tuple[SizeSpec, ...] = ()
    caches: tuple[CacheSpec, ...] = ()
    format: int = FORMAT

    def to_bytes(self) -> bytes:
        return _MARKER + json.dumps(asdict(self)).encode() + b"\0"


def manifest_of_file(file: IO[bytes], path: Path) -> Manifest:
    """Only the pages before the manifest are read, and the weights come after it."""
    if not file.seek(0, 2):
        return read_manifest(b"", path)
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return read_manifest(content, path)


def read_manifest(content: bytes | mmap.mmap, path: Path) -> Manifest:
    is_elf = content[:4] == b"\x7fELF"
    if is_elf and _is_cut(content):
        raise InputError(f"{path} is cut short; copy or export it again")
    start = content.find(_MARKER) if is_elf else -1
    if start < 0:
        raise InputError(f"{path} is not an exported library; make one with tuner export -o x.so")
    start += len(_MARKER)
    try:
        fields = json.loads(content[start : content.find(b"\0", start)])
        if (version := fields["format"]) not in (1, FORMAT):
            raise InputError(
                f"{path} has format {version} and this release reads up to {FORMAT}; "
                "upgrade schedule-tuner, or export it again"
            )
        for key in ("inputs", "outputs"):
            fields[key] = [ArraySpec(a["name"], tuple(a["shape"]), a["dtype"]) for a in fields[key]]
        fields["sizes"] = [SizeSpec(**size) for size in fields.get("sizes", ())]
        fields["caches"] = [CacheSpec(**cache) for cache in fields.get("caches", ())]
        fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
        return Manifest(**fields)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; copy or export it again") from None


def why_not_runnable(architecture: str, cpu_flags: tuple[str, ...]) -> str | None:
    """Why this machine cannot run code for such a CPU, or None if it can."""
    if architecture != platform.machine():
        return f"this machine is {platform.machine()}, not {architecture}"
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return "this machine has no /proc/cpuinfo to list its CPU's features"
    listed = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    present = next(listed, "").split()
    missing = [flag for flag in cpu_flags if flag not in present]
    return f"this machine's CPU lacks {', '.join(missing)}" if missing else None


def _is_cut(content: bytes | mmap.mmap) -> bool:
    # The table of sections ends the file. Mapping a file that lacks pages would end in SIGBUS.
    if len(content) < _ELF_HEADER.size:
        return True
    _, table_offset, entry_bytes, entries = _ELF_HEADER.unpack_from(content)
    return bool(len(content) < table_offset + entry_bytes * entries)
