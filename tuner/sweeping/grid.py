"""The grid of designs that `--vary` makes of an accelerator's description."""

import copy
import difflib
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from search_spaces.accelerator.description import Description
from search_spaces.accelerator.reading import Contradiction, description_of, presets, read_table
from search_spaces.errors import TargetError
from tuner.errors import InputError
from tuner.system.output import GENERATED
from tuner.system.paths import expand_home

#: A design's place in the grid: for each axis, the position of its value.
Position: TypeAlias = tuple[int, ...]
KeyPath: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class SweepAxis:
    """One `--vary`: keys that change together, and for each step a value for each of them."""

    keys: tuple[KeyPath, ...]
    steps: tuple[tuple[Any, ...], ...]

    @property
    def is_capacity(self) -> bool:
        return all(len(key) == 3 and key[::2] == ("memory", "size") for key in self.keys)

    def label(self, step: int) -> str:
        """Such as `scratchpad=64KiB` or `dma.latency=50`. Further keys follow from the first."""
        key, value = self.keys[0], self.steps[step][0]
        shown = "x".join(map(str, value)) if isinstance(value, list) else value
        return f"{key[1] if self.is_capacity else _spelled(key)}={shown}"


@dataclass(frozen=True, eq=False)
class Design:
    """One point of the grid. If its values contradict each other, `refusal` says how."""

    position: Position
    name: str
    values: Mapping[str, Any]
    table: Mapping[str, Any]
    description: Description | None
    refusal: str | None = None

    @property
    def file_name(self) -> str:
        return re.sub(r"[^\w.=,-]+", "", self.name.replace(" ", ","), flags=re.ASCII) + ".toml"

    @property
    def text(self) -> str:
        return f"# {GENERATED}\n{tomli_w.dumps(self.table)}"


@dataclass(frozen=True)
class DesignGrid:
    """A description's table, and the axes along which it is varied."""

    file: Path
    table: Mapping[str, Any]
    axes: tuple[SweepAxis, ...]

    @classmethod
    def read(cls, target: str | Path, vary: Mapping[str, Sequence[Any]]) -> "DesignGrid":
        """Raises InputError for a key that the description lacks, or a value that fits nowhere."""
        text = str(target).strip()
        file = presets().get(text.lower()) or expand_home(text)
        if file.suffix.lower() != ".toml":
            known = ", ".join(presets())
            raise InputError(f"--target {text!r} is no accelerator; give {known} or FILE.toml")
        if not vary:
            raise InputError("nothing is varied; give --vary KEY=V1,V2, such as dma.latency=50,100")
        try:
            table = read_table(file)
            known_keys = list(_keys_in(description_of(table, file).model_dump()))
        except TargetError as error:
            raise InputError(str(error)) from None
        axes = tuple(_axis(file, known_keys, *each) for each in vary.items())
        keys = [key for axis in axes for key in axis.keys]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise InputError(f"--vary gives {_spelled(twice[0])} twice; keep one")
        return cls(file, table, axes)._with_valid_steps()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.steps) for axis in self.axes)

    def design(self, position: Position) -> Design:
        chosen = list(zip(self.axes, position, strict=True))
        values = {k: v for axis, i in chosen for k, v in zip(axis.keys, axis.steps[i], strict=True)}
        name = " ".join(axis.label(step) for axis, step in chosen)
        table = _changed(self.table, values) | {"name": name}
        shown = {_spelled(key): value for key, value in values.items()}
        try:
            return Design(position, name, shown, table, description_of(table, self.file))
        except TargetError as error:
            return Design(position, name, shown, table, None, str(error))

    def has_no_more_memory(self, small: Design, large: Design) -> bool:
        """Whether `large` is `small` with larger memories, so that it can run the same kernels."""
        if small.description is None or large.description is None:
            return False
        places = zip(self.axes, small.position, large.position, strict=True)
        theirs = large.description.memory
        return all(axis.is_capacity or i == j for axis, i, j in places) and all(
            memory.size <= theirs[name].size for name, memory in small.description.memory.items()
        )

    def _with_valid_steps(self) -> "DesignGrid":
        """A value of the wrong kind is a typing mistake, unlike one that clashes with another."""
        for axis in self.axes:
            for step in axis.steps:
                table = _changed(self.table, dict(zip(axis.keys, step, strict=True)))
                try:
                    description_of(table, self.file)
                except Contradiction:
                    continue
                except TargetError as error:
                    raise InputError(str(error)) from None
        return self


def parse_vary(options: Sequence[str]) -> dict[str, list[Any]]:
    """From texts such as `dma.latency=50,100` or `A+B=1+2,3+4` to what `tuner.sweep` takes."""
    vary: dict[str, list[Any]] = {}
    for option in options:
        keys, _, listed = (part.strip() for part in option.partition("="))
        steps = [step.strip() for step in re.split(r",(?![^\[]*\])", listed)]
        if not keys or not all(steps):
            raise InputError(
                f"--vary {option!r} is not a key and values; write --vary dma.latency=50,100"
            )
        if keys in vary:
            raise InputError(f"--vary gives {keys} twice; keep one")
        is_linked = "+" in keys
        vary[keys] = [[*map(_value, s.split("+"))] if is_linked else _value(s) for s in steps]
    return vary


def multipliers(description: Description) -> int:
    """The multiply-adds a cycle of the fastest instruction."""
    return math.ceil(description.peak_products or 0)


def on_chip_bytes(description: Description) -> int:
    return sum(memory.size for memory in description.memory.values())


def _axis(file: Path, known: Sequence[KeyPath], text: str, values: Sequence[Any]) -> SweepAxis:
    by_name = {_spelled(key): key for key in known}
    names = [re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", name.strip()) for name in text.split("+")]
    for name in names:
        if name not in by_name:
            ends = [each for each in by_name if each.endswith(f".{name}")]
            near = ends or difflib.get_close_matches(name, by_name, 1, cutoff=0)
            raise InputError(f"{file} has no key {name} to vary; use {' or '.join(near)}")
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise InputError(f"the values of {text} are {values!r}; give a list of at least one")
    steps: list[tuple[Any, ...]] = []
    for value in values:
        step = value if len(names) > 1 else [value]
        if not isinstance(step, list | tuple) or len(step) != len(names):
            raise InputError(f"--vary {text} has {len(names)} keys; join as many values with +")
        step = tuple(list(each) if isinstance(each, tuple) else each for each in step)
        steps += [step] * (step not in steps)
    return SweepAxis(tuple(by_name[name] for name in names), tuple(steps))


def _value(text: str) -> Any:
    """As in TOML, but a word or a size needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def _keys_in(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    if not isinstance(value, dict):
        yield path
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _keys_in(inner, (*path, key))


def _spelled(key: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key)[1:]


def _changed(table: Mapping[str, Any], values: Mapping[KeyPath, Any]) -> dict[str, Any]:
    changed = copy.deepcopy(dict(table))
    for key, value in values.items():
        inner: Any = changed
        for part in key[:-1]:
            # A table that the file leaves out has its defaults.
            inner = inner[part] if isinstance(part, int) else inner.setdefault(part, {})
        inner[key[-1]] = value
    return changed
