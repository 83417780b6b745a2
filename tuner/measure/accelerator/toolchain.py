"""Compiles generated C, with a driver or the simulator, into a library that stands alone."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from search_spaces.accelerator.c_source import generate_c
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.templating import driver_header, simulator_source
from search_spaces.ir import PrimFunc
from search_spaces.target import Target
from tuner.errors import InputError, TunerError
from tuner.measure.accelerator.templating import render

_SECONDS = 600
# -Bsymbolic: a driver's `load` or `sync` must not be taken for the C library's.
_LINK = ("-shared", "-Wl,-Bsymbolic,-z,now,--no-undefined", "-o", "output")


class CompileError(TunerError):
    """The message is the compiler's first complaint."""


@dataclass(frozen=True)
class Toolchain:
    """As a `Compiler`, it builds one function. `driver` is an object file, made once."""

    command: tuple[str, ...]
    description: Description
    simulated: bool
    driver: bytes = field(repr=False)

    @classmethod
    def with_simulator(
        cls, command: tuple[str, ...], description: Description, *, computes: bool = True
    ) -> "Toolchain":
        """Unless it `computes`, it only counts cycles, which is many times quicker."""
        files = {"sim.c": simulator_source(description), "driver.h": driver_header(description)}
        options = ["-O3", "-fPIC", "-c", "sim.c", "-o", "output"]
        options += [] if computes else ["-DSIM_CYCLES_ONLY"]
        try:
            code = compile_files([*command, "-march=native", *options], files)
        except CompileError:
            try:
                code = compile_files([*command, *options], files)
            except CompileError as error:
                raise InputError(
                    f"{command[0]} cannot build the simulator ({error}); rename a function that "
                    "the C library has too, or name another compiler with --cc"
                ) from None
        return cls(command, description, True, code)

    @classmethod
    def with_driver(
        cls, command: tuple[str, ...], description: Description, driver: Path
    ) -> "Toolchain":
        """Raises InputError if the file does not compile, or lacks a function."""
        needed = [f"-Wl,--require-defined={call.function}" for _, call in description.calls()]
        options = ["-O2", "-fPIC", "-I.", "-c", "-x", "c", str(driver.absolute()), "-o", "output"]
        try:
            code = compile_files([*command, *options], {"driver.h": driver_header(description)})
            compile_files([*command, *_LINK, *needed, "driver.o", "-lm"], {"driver.o": code})
        except CompileError as error:
            raise InputError(f"--driver {driver} does not build: {error}; mend the file") from None
        return cls(command, description, False, code)

    def __call__(self, target: Target, name: str, func: PrimFunc) -> bytes:
        return self.library({name: func})

    def library(self, functions: Mapping[str, PrimFunc]) -> bytes:
        source = generate_c(self.description, functions)
        files: dict[str, str | bytes] = {
            "library.c": render("library.c", source=source),
            "driver.h": driver_header(self.description),
            "driver.o": self.driver,
        }
        # Only a real driver's kernels are timed, so the simulator's are compiled in haste.
        options = ["-O1", "-DTUNER_SIMULATED"] if self.simulated else ["-O2"]
        options += ["-fPIC", "-pipe", *_LINK, "library.c", "driver.o", "-lm"]
        return compile_files([*self.command, *options], files)


def compile_files(command: Sequence[str], files: Mapping[str, str | bytes]) -> bytes:
    """Runs the command in a folder with these files, and returns the file `output`."""
    with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        run_tool(command, Path(folder))
        return Path(folder, "output").read_bytes()


def run_tool(command: Sequence[str], folder: Path) -> None:
    """Raises CompileError with the line of its output that says most."""
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(str(error)) from None
    if result.returncode:
        lines = f"{result.stderr}{result.stdout}".strip().splitlines()
        telling = (line for line in lines if "error" in line or "defined" in line)
        raise CompileError(next(telling, lines[0] if lines else f"status {result.returncode}"))
