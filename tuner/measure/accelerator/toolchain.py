"""Compiles generated C, with a driver or the simulator, into a library that stands alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from search_spaces.accelerator.c_source import generate_c
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.simulator import simulator_source
from search_spaces.accelerator.templating import driver_header
from search_spaces.ir import PrimFunc
from search_spaces.target import Target
from search_spaces.templating import Templates
from tuner.errors import InputError
from tuner.system.compiler import CompileError, compile_files

_TEMPLATES = Templates("tuner.measure.accelerator")
# -Bsymbolic: a driver's `load` or `sync` must not be taken for the C library's.
LINK_OPTIONS = ("-shared", "-Wl,-Bsymbolic,-z,now,--no-undefined")


@dataclass(frozen=True)
class Toolchain:
    """A C compiler and an accelerator's driver, which is compiled once to an object file.

    Called as a `Compiler`, it builds one function.
    """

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
        options = ["-O3", "-fPIC", "-c", "sim.c"]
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
        options = ["-O2", "-fPIC", "-I.", "-c", "-x", "c", str(driver.absolute())]
        try:
            code = compile_files([*command, *options], {"driver.h": driver_header(description)})
            compile_files([*command, *LINK_OPTIONS, *needed, "driver.o", "-lm"], {"driver.o": code})
        except CompileError as error:
            raise InputError(f"--driver {driver} does not build: {error}; mend the file") from None
        return cls(command, description, False, code)

    def __call__(self, target: Target, name: str, func: PrimFunc) -> bytes:
        return self.library({name: func})

    def library(self, functions: Mapping[str, PrimFunc]) -> bytes:
        files: dict[str, str | bytes] = {**library_sources(self.description, functions)}
        files["driver.o"] = self.driver
        # Only a real driver's kernels are timed, so the simulator's are compiled in haste.
        options = ["-O1", "-DTUNER_SIMULATED"] if self.simulated else ["-O2"]
        options += ["-fPIC", "-pipe", *LINK_OPTIONS, "library.c", "driver.o", "-lm"]
        return compile_files([*self.command, *options], files)


def library_sources(description: Description, functions: Mapping[str, PrimFunc]) -> dict[str, str]:
    """The functions with their entry points as library.c, and the header that it includes."""
    return {
        "library.c": _TEMPLATES.render("library.c", source=generate_c(description, functions)),
        "driver.h": driver_header(description),
    }
