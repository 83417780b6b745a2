"""A TCP connection on which no wait is endless."""

import errno
import os
import select
import socket
import struct
from collections.abc import Callable
from typing import Any

from tuner.measure.remote.address import Endpoint
from tuner.system.faults import Abandoned
from tuner.system.limits import Stop

CONNECT_SECONDS = 5.0
_POLL_SECONDS = 0.1
#: A message cut in two ends a stock server, so one that is moving is finished before stopping.
_GRACE_SECONDS = 0.5


class Lost(Exception):
    """The loss of a connection. A new one may work."""


class Unusable(Lost):
    """The lack of anything suitable at an address. The text says what to do about it."""


class Channel:
    """A TCP connection. `silence` is how long the peer may neither send nor take a byte."""

    def __init__(self, endpoint: Endpoint, silence: float, stop: Stop) -> None:
        self.silence, self.stop = silence, stop
        try:
            found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise Unusable(f"the host {endpoint.host!r} is unknown") from None
        for family, kind, protocol, _, place in found:
            try:
                self._socket = socket.socket(family, kind, protocol)
                return self._connect(place, CONNECT_SECONDS / len(found))
            except (OSError, Lost) as error:
                reason = _reason(error)
        raise Unusable(f"cannot connect to {endpoint} ({reason})")

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._transfer(select.POLLOUT, self._socket.send, rest) :]

    def receive(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            rest = rest[self._transfer(select.POLLIN, self._socket.recv_into, rest) :]
        return data

    def receive_int(self) -> int:
        return int(struct.unpack("<i", self.receive(4))[0])

    def receive_sized(self, size: int, most: int) -> bytearray:
        """`size` is the peer's word, so it is not believed beyond `most`."""
        if not 0 <= size <= most:
            self.close()
            raise Lost("it sent something other than TVM's protocol")
        return self.receive(size)

    @property
    def is_open(self) -> bool:
        return self._socket.fileno() >= 0

    def close(self) -> None:
        self._socket.close()

    def _connect(self, place: Any, seconds: float) -> None:
        try:
            self._socket.setblocking(False)
            keep_alive(self._socket)
            code = self._socket.connect_ex(place)
            if code == errno.EINPROGRESS:
                self._wait(select.POLLOUT, seconds)
                code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code:
                raise OSError(code, os.strerror(code))
        except BaseException:
            self.close()
            raise

    def _transfer(self, event: int, move: Callable[[memoryview], int], data: memoryview) -> int:
        try:
            while True:
                try:
                    count = move(data)
                except BlockingIOError:
                    self._wait(event, self.silence)
                    continue
                if count == 0:
                    raise Lost("the connection was closed")
                return count
        except (OSError, Lost) as error:
            self.close()
            raise Lost(_reason(error)) from None
        except Abandoned:
            self.close()
            raise

    def _wait(self, event: int, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._socket, event)
        # Polls are counted and no clock is read, so time for which we were suspended is left out.
        waited = 0.0
        while not poller.poll(1000 * _POLL_SECONDS):
            waited += _POLL_SECONDS
            if waited >= _GRACE_SECONDS:
                self.stop.check()
            if waited >= seconds:
                raise Lost(f"no answer for {seconds:.3g} s")


def keep_alive(connection: socket.socket) -> None:
    """Sends small messages at once, and notices in about 30 s that the peer's machine is gone."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 10), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 4)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def sized(text: str) -> bytes:
    """A string as greetings and trackers carry it."""
    data = text.encode()
    return struct.pack("<i", len(data)) + data


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()
