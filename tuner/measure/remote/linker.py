"""Makes the shared libraries that a server loads, so that a device needs no compiler."""

import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

from search_spaces.ir import PrimFunc
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.measure.object_code import link, object_code
from tuner.measure.thread_pool import POOL_OPTIONS, pool_source
from tuner.system.compiler import CompileError

_ELF_OBJECT = b"\1\0"


@dataclass(frozen=True)
class Linker:
    """A C compiler's command. As a `Compiler`, it builds a CPU's function for a device."""

    command: tuple[str, ...]

    def __call__(self, target: Target, name: str, func: PrimFunc) -> bytes:
        code = object_code(target.build({name: func}))
        # A cluster's worker may lack the compiler. The object is then linked before its upload.
        return self.linked(code) if shutil.which(self.command[0]) else code

    def linked(self, code: bytes) -> bytes:
        """A library as it is, or one made from an object file."""
        return self._build("code.o", code) if code[16:18] == _ELF_OBJECT else code

    @functools.cache  # noqa: B019
    def harness(self) -> bytes:
        source = pool_source().encode() + Path(__file__).with_name("harness.c").read_bytes()
        return self._build("harness.c", source, *POOL_OPTIONS)

    def _build(self, name: str, content: bytes, *options: str) -> bytes:
        try:
            return link(self.command, name, content, *options)
        except CompileError as reason:
            raise InputError(
                f"{self.command[0]} cannot build a library for the device ({reason}); "
                "install its C library's headers, or name another compiler with --cc"
            ) from None
