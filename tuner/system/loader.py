"""Loads a shared library from bytes or a file. Nothing else in the project loads built code."""

import _ctypes
import ctypes
import itertools
import os
import sys
import tempfile
import weakref
from typing import IO, Any

from tuner.errors import TunerError

#: A smaller file is copied, so that it may be written over while it is loaded.
MAPPED_FROM_BYTES = 16 * 2**20
_loads = itertools.count(1)


class LoadError(TunerError):
    """The dynamic loader refused a library. The message is its reason."""


class SharedObject:
    """A shared library in this process. `symbols` has its C functions.

    A large open file is mapped, and not copied. The library is unloaded with the last
    reference to this object, to `symbols` or one of its functions, and to its `tvm_module`.
    """

    def __init__(self, code: bytes | IO[bytes]) -> None:
        if not isinstance(code, bytes) and not _is_worth_mapping(code):
            code.seek(0)
            code = code.read()
        file = _anonymous_file() if isinstance(code, bytes) else _duplicate(code)
        self._path = _unused_path(file)
        try:
            if isinstance(code, bytes):
                file.write(code)
                file.flush()
            self.symbols = ctypes.CDLL(self._path)
        except OSError as error:
            file.close()
            raise LoadError(str(error).removeprefix(f"{self._path}: ")) from None
        # Not at exit, when another thread may still be running its code.
        weakref.finalize(self.symbols, _unload, self.symbols._handle, file).atexit = False

    def tvm_module(self) -> Any:
        """The functions that TVM built into it, which take TVM's tensors."""
        import tvm_ffi

        return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(self._path, "so")


def can_load() -> bool:
    """Whether this machine has a place from which a `SharedObject` may run."""
    return sys.platform == "linux" and (
        hasattr(os, "memfd_create") or not os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC
    )


def _is_worth_mapping(file: IO[bytes]) -> bool:
    may_run_there = not os.fstatvfs(file.fileno()).f_flag & os.ST_NOEXEC
    return may_run_there and os.fstat(file.fileno()).st_size >= MAPPED_FROM_BYTES


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # unlike a temporary folder, never mounted noexec
        return os.fdopen(os.memfd_create("tuner-library"), "wb")
    return tempfile.TemporaryFile()


def _duplicate(file: IO[bytes]) -> IO[bytes]:
    return os.fdopen(os.dup(file.fileno()), "rb")


def _unused_path(file: IO[bytes]) -> str:
    # The dynamic loader knows a library by the text of its path, and would serve the old code
    # when a descriptor's number is reused. So each path spells a count in steps that go nowhere.
    steps = "".join("./" if bit == "1" else "/" for bit in f"{next(_loads):b}")
    return f"/proc/self/fd/{steps}{file.fileno()}"


def _unload(handle: int, file: IO[bytes]) -> None:
    _ctypes.dlclose(handle)
    file.close()
