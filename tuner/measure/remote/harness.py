"""Our side of harness.c: arrays and functions in a server's memory, and running them."""

import contextlib
import math
import secrets
import signal
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm_ffi

from tuner.checking.error_bounds import numpy_type
from tuner.checking.kernel_check import ArrayState
from tuner.measure.remote.channel import Lost, Unusable
from tuner.measure.remote.session import RemoteError, RemoteHandle, Session, Value
from tuner.system.faults import Abandoned, Fault

#: A running kernel is asked about this often, which shows that the server still answers.
_POLL_SECONDS = 0.2
_CHUNK_BYTES = 2**20


class LostWhileRunning(Lost):
    """A connection lost while a kernel ran. Rarely, the kernel has killed its process."""


@dataclass(eq=False)
class RemoteArray:
    """An array on the device, which is freed soon after the last reference here has gone."""

    pointer: int
    size: int
    uploaded: int = 0


@dataclass(frozen=True, eq=False)
class RemoteFunction:
    """A function on the device, unloaded soon after the last reference here has gone."""

    handle: RemoteHandle


class Harness:
    """The functions of harness.c, loaded into one session."""

    def __init__(self, session: Session, library: bytes) -> None:
        """Raises RemoteError if the server cannot load the library."""
        self.session = session
        #: What it would cost to set the same tasks up in another session.
        self.upload_seconds = 0.0
        self._module = self._load(library)
        self._functions: dict[str, RemoteHandle] = {}
        self._dead_arrays: list[int] = []
        self._dead_handles: list[RemoteHandle] = []

    def cpus(self) -> list[int]:
        return [int(word) for word in self._call("cpus").split()]

    def read(self, path: str) -> str:
        return str(self._call("read", path).decode(errors="replace"))

    def begin(self, environment: Mapping[str, str]) -> None:
        self._call("begin", *(word for pair in environment.items() for word in pair))

    def load(self, library: bytes, name: str) -> RemoteFunction:
        while self._dead_handles:
            self.session.free(self._dead_handles.pop())
        module = self._load(library)
        function = RemoteFunction(self._function(module, name))
        weakref.finalize(function, self._dead_handles.extend, [module, function.handle])
        return function

    def create(self, shape: tuple[int, ...], dtype: str) -> RemoteArray:
        if dead := [self._dead_arrays.pop() for _ in range(len(self._dead_arrays))]:
            self._call("destroy", *dead)
        size, kind = math.prod(shape) * numpy_type(dtype).itemsize, tvm_ffi.dtype(dtype)
        array = RemoteArray(self._call("create", size, kind.type_code, kind.bits, *shape), size)
        weakref.finalize(array, self._dead_arrays.append, array.pointer)
        return array

    def upload(self, array: RemoteArray, content: bytes) -> None:
        """Goes on from where an earlier call was stopped."""
        while (start := array.uploaded) < len(content):
            began = time.monotonic()
            self._call("upload", array.pointer, start, content[start : start + _CHUNK_BYTES])
            array.uploaded += _CHUNK_BYTES
            self.upload_seconds += time.monotonic() - began

    def download(self, array: RemoteArray) -> bytes:
        return b"".join(
            self._call("download", array.pointer, start, min(_CHUNK_BYTES, array.size - start))
            for start in range(0, array.size, _CHUNK_BYTES)
        )

    def restore(self, arrays: Sequence[RemoteArray]) -> None:
        self._call("restore", *(array.pointer for array in arrays))

    def approve(self, arrays: Sequence[RemoteArray]) -> None:
        self._call("approve", *(array.pointer for array in arrays))

    def inspect(self, arrays: Sequence[RemoteArray]) -> list[ArrayState]:
        return [ArrayState(byte) for byte in self._call("inspect", *(a.pointer for a in arrays))]

    def run(
        self, function: RemoteFunction, arrays: Sequence[RemoteArray], calls: int, limit: float
    ) -> float:
        """The mean seconds of a call, by the device's clock. A Fault spoils the session."""
        poll, pointers = int(_POLL_SECONDS * 1e9), [array.pointer for array in arrays]
        self.session.channel.stop.check()
        try:
            result, polls = self._call("run", poll, function.handle, calls, *pointers), 1
            while result is None and polls * _POLL_SECONDS < limit:
                result, polls = self._call("wait", poll), polls + 1
        except RemoteError as error:
            raise Fault("run_error", str(error)) from None
        except Lost as lost:
            raise LostWhileRunning(str(lost)) from None
        except Abandoned:
            self.session.close()  # nothing else stops the kernel
            raise
        if result is None:
            raise Fault("timeout", f"did not end within {limit:.3g} s")
        if isinstance(result, int):
            raise Fault("crash", f"crashed ({signal.strsignal(result)})" if result else "exited")
        return max(float(result), 1e-10)

    def _call(self, name: str, *arguments: Value) -> Any:
        if name not in self._functions:
            self._functions[name] = self._function(self._module, name)
        return self.session.call(self._functions[name], *arguments)

    def _function(self, module: RemoteHandle, name: str) -> RemoteHandle:
        found = self.session.call("tvm.rpc.server.ModuleGetFunction", module, name, False)
        if not isinstance(found, RemoteHandle):
            raise RemoteError(f"the library has no function {name}")
        return found

    def _load(self, library: bytes) -> RemoteHandle:
        # The dynamic loader would serve an earlier library of the same name.
        name = f"tuner-{secrets.token_hex(8)}.so"
        try:
            self.session.call("tvm.rpc.server.upload", name, library)
        except RemoteError as error:
            raise Unusable(f"the server cannot store a file ({error})") from None
        try:
            return self.session.call("tvm.rpc.server.load_module", name)
        except RemoteError as error:
            raise RemoteError(str(error).rpartition(f"{name}: ")[2]) from None
        finally:
            with contextlib.suppress(Lost, RemoteError):  # a server may lack it
                self.session.call("tvm.rpc.server.remove", name)
