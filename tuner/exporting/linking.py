"""Links a library's objects so that nothing but its own entry points is visible."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tuner.errors import InputError
from tuner.system.compiler import CompileError, run_tool

_ENDINGS = ("", "_with", "_pack", "_memory_bytes", "_status_text", "_prepare", "_run", "_step")
_CACHE_ENDINGS = ("_in_place", "_run_in_place")


@dataclass(frozen=True)
class LibraryLinker:
    """The steps from `entry.c`, `weights.s` and the kernels' objects in `folder` to a library."""

    compiler: tuple[str, ...]
    folder: Path
    name: str
    kernels: Sequence[str]

    def compile(self) -> None:
        self._run(*self.compiler, "-O2", "-fPIC", "-std=gnu11", "-c", "entry.c", "weights.s")

    def link_shared(self, output: Path) -> None:
        script = f"{{ global: {'; '.join(self._entry_points)}; local: *; }};"
        (self.folder / "exports.map").write_text(script, encoding="utf-8")
        # The manifest, in entry.o, comes before the weights, so that it is found at once.
        objects = "entry.o", *self.kernels, "weights.o"
        options = "-shared", "-Wl,--version-script=exports.map,-z,noexecstack", "-o", "library.so"
        self._run(*self.compiler, *options, *objects, "-lm", "-lpthread")
        (self.folder / "library.so").replace(output)

    def link_static(self, output: Path) -> None:
        """Every model has a `kernel0` and a pool, so they become one object's local symbols."""
        self._run(*self.compiler, "-r", "-nostdlib", "-o", "code.o", "entry.o", *self.kernels)
        kept = [f"--keep-global-symbol={symbol}" for symbol in self._entry_points]
        self._run(self._tool("objcopy"), *kept, "code.o")
        self._run(self._tool("ar"), "rcs", "library.a", "code.o", "weights.o")
        (self.folder / "library.a").replace(output)

    @property
    def _entry_points(self) -> list[str]:
        return [self.name + ending for ending in (*_ENDINGS, *_CACHE_ENDINGS)]

    def _tool(self, name: str) -> str:
        """The one of the compiler's binutils, which knows the target's objects."""
        return self._run(*self.compiler, f"-print-prog-name={name}").strip()

    def _run(self, *command: str) -> str:
        try:
            return run_tool(command, self.folder)
        except CompileError as reason:
            raise InputError(
                f"{command[0]} could not link the library ({reason}); "
                "name another compiler with --cc"
            ) from None
