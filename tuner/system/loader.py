"""Loads a shared library from its bytes. Nothing else in the project loads code that it built."""

import _ctypes
import ctypes
import itertools
import os
import sys
import tempfile
import weakref
from typing import IO, Any

import tvm_ffi

from tuner.errors import TunerError

_loads = itertools.count(1)


class LoadError(TunerError):
    """The dynamic loader refused a library. The message is its reason."""


class SharedObject:
    """A shared library in this process. `symbols` has its C functions.

    It is unloaded with the last reference to this object and to its `tvm_module`.
    """

    def __init__(self, code: bytes) -> None:
        file = _anonymous_file()
        self._path = _unused_path(file)
        try:
            file.write(code)
            file.flush()
            self.symbols = ctypes.CDLL(self._path)
        except OSError as error:
            file.close()
            raise LoadError(str(error).removeprefix(f"{self._path}: ")) from None
        # Not at exit, when another thread may still be running its code.
        weakref.finalize(self, _unload, self.symbols._handle, file).atexit = False

    def tvm_module(self) -> Any:
        """The functions that TVM built into it, which take TVM's tensors."""
        return tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(self._path, "so")


def can_load() -> bool:
    """Whether this machine has a place from which a `SharedObject` may run."""
    return sys.platform == "linux" and (
        hasattr(os, "memfd_create") or not os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC
    )


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):  # unlike a temporary folder, never mounted noexec
        return os.fdopen(os.memfd_create("tuner-library"), "wb")
    return tempfile.TemporaryFile()


def _unused_path(file: IO[bytes]) -> str:
    # The dynamic loader knows a library by the text of its path, and would serve the old code
    # when a descriptor's number is reused. So each path spells a count in steps that go nowhere.
    steps = "".join("./" if bit == "1" else "/" for bit in f"{next(_loads):b}")
    return f"/proc/self/fd/{steps}{file.fileno()}"


def _unload(handle: int, file: IO[bytes]) -> None:
    _ctypes.dlclose(handle)
    file.close()
