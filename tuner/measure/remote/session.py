"""The client's side of TVM's RPC protocol, as far as calling functions needs it.

TVM's own client blocks in C++ with no timeout. It can only be ended by killing its process, and a
stock server does not outlive the half message which that may leave.
"""

import contextlib
import enum
import io
import struct
from dataclasses import dataclass
from typing import Any, TypeAlias

from tuner.measure.remote.channel import Channel, Lost, Unusable, sized
from tuner.system.faults import Abandoned

MAGIC = 0xFF271
WRONG_KEY = MAGIC + 2
_VERSION = b"0.8.0"
_MOST_REPLY_BYTES = 2**26


class _Code(enum.IntEnum):
    """The kinds of packet in TVM's RPC protocol."""

    SHUTDOWN = 1
    INIT = 2
    CALL = 3
    RETURN = 4
    EXCEPTION = 5
    GET_FUNCTION = 9
    FREE = 10


class _Type(enum.IntEnum):
    """The kinds of value in a packet."""

    NONE = 0
    INT = 1
    BOOL = 2
    FLOAT = 3
    POINTER = 4
    TEXT = 8
    BYTES = 9
    FUNCTION = 68


@dataclass(frozen=True)
class RemoteHandle:
    """A function or a module in the server's memory."""

    type: int
    pointer: int


Value: TypeAlias = bool | int | str | bytes | RemoteHandle


class RemoteError(Exception):
    """The failure of a function on the server. The session goes on."""


class Session:
    """A session with an RPC server.

    Creating one waits, for as long as the channel allows, until the server is free.
    """

    def __init__(self, channel: Channel, key: str) -> None:
        self.channel = channel
        self._functions: dict[str, RemoteHandle | None] = {}
        try:
            channel.send(struct.pack("<i", MAGIC) + sized(f"client:{key}"))
            answer = channel.receive_int()
        except Lost as lost:  # as at a tracker's port, or a tunnel with nothing behind it
            raise Unusable(f"it is not an RPC server ({lost})") from None
        if answer != MAGIC:
            channel.close()
        if answer == WRONG_KEY:
            raise Unusable("the server wants another key, or serves only through its tracker")
        if answer != MAGIC:
            raise Unusable("it is not an RPC server")
        channel.receive_sized(channel.receive_int(), 2**16)
        try:
            self._exchange(_Code.INIT, struct.pack("<Q", len(_VERSION)) + _VERSION)
        except RemoteError as error:
            raise Unusable(f"it runs another TVM than 0.27 ({error})") from None

    def function(self, name: str) -> RemoteHandle | None:
        """One of the server's global functions, if it has it."""
        if name not in self._functions:
            (pointer,) = self._exchange(_Code.GET_FUNCTION, b"", name)
            self._functions[name] = RemoteHandle(_Type.FUNCTION, pointer) if pointer else None
        return self._functions[name]

    def call(self, function: RemoteHandle | str, *arguments: Value) -> Any:
        found = self.function(function) if isinstance(function, str) else function
        if found is None:
            raise Unusable(f"the server has no function {function}")
        kind, value = self._exchange(_Code.CALL, struct.pack("<Q", found.pointer), *arguments)
        return RemoteHandle(kind, value) if kind >= _Type.FUNCTION else value

    def free(self, handle: RemoteHandle) -> None:
        self._exchange(_Code.FREE, b"", RemoteHandle(_Type.POINTER, handle.pointer))

    def close(self) -> None:
        self.channel.silence = 0
        with contextlib.suppress(Lost, Abandoned):
            self.channel.send(struct.pack("<Qi", 4, _Code.SHUTDOWN))
        self.channel.close()

    def _exchange(self, code: _Code, head: bytes, *arguments: Value) -> list[Any]:
        self.channel.stop.check()
        body = b"".join([head, struct.pack("<i", len(arguments)), *map(_encode, arguments)])
        self.channel.send(struct.pack("<Qi", len(body) + 4, code) + body)
        (size,) = struct.unpack("<Q", self.channel.receive(8))
        reply = io.BytesIO(self.channel.receive_sized(size, _MOST_REPLY_BYTES))
        try:
            answer, count = struct.unpack("<ii", reply.read(8))
            values = [_decode(reply) for _ in range(count)]
        except (struct.error, ValueError):
            raise Lost("it sent something other than TVM's protocol") from None
        if answer == _Code.EXCEPTION:
            raise RemoteError(str(values[0]).strip().rpartition("\n")[2])
        if answer != _Code.RETURN:
            raise Lost("the server ended the session")
        return values


def _encode(value: Value) -> bytes:
    if isinstance(value, RemoteHandle):
        return struct.pack("<iQ", value.type, value.pointer)
    if isinstance(value, int):
        return struct.pack("<iq", _Type.BOOL if isinstance(value, bool) else _Type.INT, value)
    kind, data = (_Type.TEXT, value.encode()) if isinstance(value, str) else (_Type.BYTES, value)
    return struct.pack("<iQ", kind, len(data)) + data


def _decode(reply: io.BytesIO) -> Any:
    kind = _Type(struct.unpack("<i", reply.read(4))[0])
    if kind == _Type.NONE:
        return None
    layout = {_Type.FLOAT: "<d", _Type.INT: "<q"}.get(kind, "<Q")
    (word,) = struct.unpack(layout, reply.read(8))
    if kind == _Type.TEXT:
        return reply.read(word).decode(errors="replace")
    return reply.read(word) if kind == _Type.BYTES else word
