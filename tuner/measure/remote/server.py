"""`tuner serve`: gives each client in turn a process of its own, and outlives them all."""

import contextlib
import logging
import mmap
import os
import select
import shutil
import signal
import socket
import struct
import tempfile
import time
import traceback
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import tvm
import tvm.rpc
import tvm_ffi

from tuner.measure.remote.channel import keep_alive, sized
from tuner.measure.remote.registration import Registration
from tuner.measure.remote.session import MAGIC, WRONG_KEY
from tuner.measure.remote.sources import IS_WANTED
from tuner.system.zygote import become_expendable

_log = logging.getLogger("tuner")
_GREETING_SECONDS = 10.0
_MOST_GREETING_BYTES = 1024
_HUNG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP | select.POLLERR


@dataclass(eq=False)
class _Client:
    """A client that has connected.

    `deadline` is for its greeting and, once it is served, for a session that it has limited.
    """

    connection: socket.socket
    deadline: float
    greeting: bytes = b""
    session_seconds: float = float("inf")


@dataclass(frozen=True)
class _Served:
    """A session in progress. Only its process holds the other end of `liveness_pipe` open."""

    client: _Client
    pid: int
    liveness_pipe: int
    folder: Path


class RpcServer:
    """An RPC server that forks a process for each session.

    It has one thread, so that forking is safe. It runs no client's code, and waits on none.
    """

    def __init__(
        self, listener: socket.socket, key: str, registration: Registration | None
    ) -> None:
        self._listener, self._key, self._registration = listener, key, registration
        self._greeting: list[_Client] = []
        self._queue: deque[_Client] = deque()
        self._served: _Served | None = None
        self._is_wanted = mmap.mmap(-1, 1)
        listener.setblocking(False)

    def serve_forever(self) -> NoReturn:
        try:
            while True:
                self._step()
        finally:
            self._end_session()

    def _step(self) -> None:
        if self._served is None and self._queue:
            self._begin_session(self._queue.popleft())
        self._is_wanted[0] = bool(self._queue)
        if self._registration:
            self._registration.keep_up(is_free=self._served is None)
        ready = self._poll()
        if served := self._served:
            if {served.liveness_pipe, served.client.connection.fileno()} & ready:
                self._end_session()
            elif time.monotonic() > served.client.deadline:
                _log.warning("Ended a session that passed its client's time limit")
                self._end_session()
        for client in [each for each in self._queue if each.connection.fileno() in ready]:
            self._queue.remove(client)
            client.connection.close()
        for client in list(self._greeting):
            if client.connection.fileno() in ready or time.monotonic() > client.deadline:
                self._hear(client)
        if self._listener.fileno() in ready:
            with contextlib.suppress(OSError):
                connection = self._listener.accept()[0]
                keep_alive(connection)
                self._greeting.append(_Client(connection, time.monotonic() + _GREETING_SECONDS))

    def _poll(self) -> set[int]:
        poller = select.poll()
        for readable in (self._listener, *(client.connection for client in self._greeting)):
            poller.register(readable, select.POLLIN)
        for client in self._queue:
            poller.register(client.connection, _HUNG_UP)
        if self._served:
            poller.register(self._served.client.connection, _HUNG_UP)
            poller.register(self._served.liveness_pipe, select.POLLHUP)
        return {descriptor for descriptor, _ in poller.poll(500)}

    def _hear(self, client: _Client) -> None:
        """Answers a greeting at once, and leaves the client's first request to wait its turn."""
        self._greeting.remove(client)
        with contextlib.suppress(OSError, ValueError):
            more = client.connection.recv(_MOST_GREETING_BYTES, socket.MSG_DONTWAIT)
            client.greeting += more
            words = _words_of(client.greeting)
            if words is None and more:
                return self._greeting.append(client)
            if words and self._admits(words[0]):
                for word in words:
                    if word.startswith("-timeout="):
                        client.session_seconds = float(word.removeprefix("-timeout="))
                client.connection.sendall(struct.pack("<i", MAGIC) + sized(f"server:{self._key}"))
                return self._queue.append(client)
            client.connection.sendall(struct.pack("<i", WRONG_KEY))
        return client.connection.close()

    def _admits(self, word: str) -> bool:
        key = word.removeprefix("client:")
        return key in ("", self._key) or bool(self._registration and self._registration.redeem(key))

    def _begin_session(self, client: _Client) -> None:
        client.deadline = time.monotonic() + client.session_seconds
        self._is_wanted[0] = bool(self._queue)
        folder = Path(tempfile.mkdtemp(prefix="tuner-serve-"))
        liveness_pipe, held = os.pipe()
        if (pid := os.fork()) == 0:
            self._run_session(client.connection, folder)
        self._served = _Served(client, pid, liveness_pipe, folder)
        os.close(held)

    def _run_session(self, connection: socket.socket, folder: Path) -> NoReturn:
        try:
            become_expendable()
            self._listener.close()
            for other in (*self._greeting, *self._queue):
                other.connection.close()
            if self._registration:
                self._registration.close()
            os.chdir(folder)
            functions = {
                "tvm.rpc.server.workpath": lambda name: str(folder / name),
                "tvm.rpc.server.load_module": lambda name: tvm.runtime.load_module(
                    str(folder / name)
                ),
                IS_WANTED: lambda: bool(self._is_wanted[0]),
            }
            for name, function in functions.items():
                tvm_ffi.register_global_func(name, function, override=True)
            connection.setblocking(True)
            with contextlib.suppress(RuntimeError):  # the client went away in mid-message
                tvm_ffi.get_global_func("rpc.ServerLoop")(connection.fileno())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)

    def _end_session(self) -> None:
        if self._served is None:
            return
        served, self._served = self._served, None
        os.kill(served.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(served.pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(served.pid, 0)[1])
        served.client.connection.close()
        os.close(served.liveness_pipe)
        shutil.rmtree(served.folder, ignore_errors=True)
        if code not in (0, -signal.SIGKILL):
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            _log.warning("A session died (%s); serving goes on", cause)


def _words_of(greeting: bytes) -> list[str] | None:
    """None until it is whole. Raises ValueError if it is not an RPC client's."""
    if len(greeting) < 8:
        return None
    magic, size = struct.unpack_from("<ii", greeting)
    if magic != MAGIC or not 0 < size < _MOST_GREETING_BYTES:
        raise ValueError
    return greeting[8:].decode().split() if len(greeting) >= 8 + size else None
