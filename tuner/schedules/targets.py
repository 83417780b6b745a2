"""From the text of `--target` to a target."""

import re

from search_spaces.accelerator.reading import presets, read_description
from search_spaces.accelerator.target import CUSTOM, AcceleratorTarget
from search_spaces.cpu.hardware import parse_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import TargetError
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.system.paths import expand_home


def open_target(text: str | None, threads: int) -> Target:
    """An accelerator has one thread, whatever is asked."""
    try:
        return _accelerator(text or "") or _cpu(text or "host", threads)
    except TargetError as error:
        raise InputError(str(error)) from None


def target_key(text: str) -> str:
    """The name under which the target's results are stored."""
    return open_target(text, threads=1).key


def _accelerator(text: str) -> AcceleratorTarget | None:
    word, known = text.strip().lower(), presets()
    if word.endswith(".toml"):
        return AcceleratorTarget(read_description(expand_home(text.strip())))
    stored = re.fullmatch(r"([\w-]+)-[0-9a-f]{12}", word)
    name = stored[1] if stored else word
    target = AcceleratorTarget(read_description(known[name])) if name in known else None
    if stored and name in (*known, CUSTOM) and (target is None or target.key != word):
        raise TargetError(
            f"{word} stands for an accelerator's description; give that file with --target"
        )
    return target


def _cpu(text: str, threads: int) -> CpuTarget:
    try:
        return CpuTarget(parse_cpu(text), threads)
    except TargetError as error:
        if text.lstrip().startswith("{"):
            raise
        others = f"an accelerator is {', '.join(presets())} or FILE.toml"
        raise TargetError(f"{error} ({others})") from None
