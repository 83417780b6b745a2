"""Puts compiled code into a module, so that TVM links it whenever it runs or exports that."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tvm

from tuner.errors import InputError
from tuner.system.compiler import CompileError, run_tool


def compile_c(compiler: Sequence[str], files: Sequence[Path], needed: Iterable[str] = ()) -> Any:
    """One object from C and object files, which must define `needed`, as a TVM module."""
    for file in files:
        if not file.is_file():
            raise InputError(f"there is no file {file}; check its path")
    with tempfile.TemporaryDirectory() as folder:
        linked = Path(folder, "linked.o")
        # Left to the loader, a missing function would end the process at its first call.
        required = [f"-Wl,--require-defined={name}" for name in needed]
        command = [*compiler, "-O2", "-fPIC", "-r", "-nostdlib", "-o", str(linked), *required]
        command += [str(file.resolve()) for file in files]
        try:
            run_tool(command, Path(folder))
        except CompileError as error:
            names = ", ".join(file.name for file in files)
            raise InputError(f"cannot compile {names}: {error}; mend the C") from None
        return tvm.runtime.load_static_library(str(linked), [])


def libraries_of(module: Any) -> list[Any]:
    return list(module.attrs.get("external_mods", [])) if module.attrs else []


def with_library(module: Any, library: Any) -> Any:
    linked = libraries_of(module)
    if any(each.same_as(library) for each in linked):
        return module
    return module.with_attr("external_mods", [*linked, library])
