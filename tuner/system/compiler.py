"""Finds a C compiler and runs it. Nothing else in the project starts one."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tuner.errors import InputError, TunerError

_SECONDS = 600.0
_SECONDS_TO_ANSWER = 60.0
_CAUSE = re.compile(r"\berror:|undefined (reference|symbol)|not defined|multiple definition|FAILED")
# A compiler ends with such a line when its linker has already said why.
_LINKER_FAILED = re.compile(r"ld returned \d+ exit status|linker command failed")


class CompileError(TunerError):
    """A compiler failed or ran out of time. The message is one line with its reason."""


def compile_files(command: Sequence[str], files: Mapping[str, str | bytes]) -> bytes:
    """Runs a compiler in a new folder with these files, and returns what it writes for `-o`."""
    with tempfile.TemporaryDirectory(prefix="tuner-") as name:
        folder = Path(name)
        for file, content in files.items():
            (folder / file).write_bytes(content.encode() if isinstance(content, str) else content)
        run_tool([*command, "-o", "output"], folder)
        if not (folder / "output").is_file():
            raise CompileError("it wrote no file")
        return (folder / "output").read_bytes()


def run_tool(command: Sequence[str], folder: Path | None = None, seconds: float = _SECONDS) -> str:
    """Runs a compiler, or a program that it made, and returns what that printed."""
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        raise CompileError(f"it did not end within {seconds:g} s") from None
    except OSError as error:
        raise CompileError(str(error)) from None
    if result.returncode:
        reason = _reason(f"{result.stderr}\n{result.stdout}")
        raise CompileError(reason or f"exit status {result.returncode}")
    return result.stdout


def _reason(printed: str) -> str | None:
    lines = [line for line in printed.splitlines() if line and not _LINKER_FAILED.search(line)]
    return next(filter(_CAUSE.search, lines), lines[0] if lines else None)


def find_compiler(given: str | None, architecture: str | None) -> tuple[str, ...]:
    """The command of `--cc`, or else of a usual compiler. None stands for any architecture."""
    if given is None:
        return _usual_compiler(architecture or platform.machine())
    command = _command(given)
    if command is None:
        raise InputError(f"--cc {given!r} is not a program; give a C compiler such as gcc")
    machine = _machine(command)
    if machine is None:
        raise InputError(f"--cc {given!r} does not work as a C compiler; give one such as gcc")
    if architecture not in (None, machine):
        raise InputError(
            f"--cc {given!r} compiles for {machine}, but the target is {architecture}; "
            f"give one such as {architecture}-linux-gnu-gcc"
        )
    return command


def _usual_compiler(architecture: str) -> tuple[str, ...]:
    cross = f"{architecture}-linux-gnu-gcc"
    for name in (os.environ.get("CC", ""), "cc", "gcc", "clang", cross):
        command = _command(name)
        if command and _machine(command) == architecture:
            return command
    example = "gcc" if architecture == platform.machine() else cross
    raise InputError(
        f"there is no C compiler for {architecture} to link the library; "
        f"install {example}, or name one with --cc"
    )


def _command(text: str) -> tuple[str, ...] | None:
    try:
        program, *options = [text] if shutil.which(text) else shlex.split(text)
    except ValueError:
        return None
    found = shutil.which(program)
    # Absolute, because it runs in another folder; not resolved, because wrappers go by their name.
    return (os.path.abspath(found), *options) if found else None  # noqa: PTH100


def _machine(command: tuple[str, ...]) -> str | None:
    try:
        answer = run_tool([*command, "-dumpmachine"], seconds=_SECONDS_TO_ANSWER)
    except CompileError:
        return None
    machine, dash, _ = answer.strip().partition("-")
    return machine if dash and machine else None
