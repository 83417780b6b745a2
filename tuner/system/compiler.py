"""Finds the C compiler that links a library."""

import os
import platform
import shlex
import shutil
import subprocess

from tuner.errors import InputError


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
        answer = subprocess.run(
            [*command, "-dumpmachine"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    machine, dash, _ = answer.stdout.decode(errors="replace").strip().partition("-")
    return machine if answer.returncode == 0 and dash and machine else None
