"""Talks to TVM's tracker, as a client that wants a server or as a server that offers itself."""

import enum
import json
import math
import struct
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from tuner.measure.remote.address import Endpoint
from tuner.measure.remote.channel import Channel, Lost, Unusable, sized
from tuner.system.limits import Stop

MAGIC = 0x2F271


class _TrackerCode(enum.IntEnum):
    """The kinds of message in the tracker's protocol."""

    PUT = 3
    REQUEST = 4
    UPDATE_INFO = 5
    SUMMARY = 6
    PENDING_TICKETS = 7


@dataclass(frozen=True)
class Census:
    """A tracker's counts, for each key, of registered servers and of waiting clients."""

    servers: Counter[str]
    waiting: Counter[str]


class Tracker:
    """A connection to a tracker.

    A ticket is the one-time key with which a server admits the client that the tracker chose.
    """

    def __init__(self, endpoint: Endpoint, silence: float, stop: Stop) -> None:
        self._endpoint = endpoint
        self.channel = Channel(endpoint, silence, stop)
        try:
            self.channel.send(struct.pack("<i", MAGIC))
            if self.channel.receive_int() != MAGIC:
                raise Lost("it answered something else")
        except Lost as lost:
            self.channel.close()
            raise Unusable(f"{endpoint} does not answer as a tracker ({lost})") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.channel.close()

    def census(self) -> Census:
        summary = self._ask(_TrackerCode.SUMMARY)[1]
        keys = (server["key"].removeprefix("server:") for server in summary["server_info"])
        waiting = {key: queue["pending"] for key, queue in summary["queue_info"].items()}
        return Census(Counter(keys), Counter(waiting))

    def request(self, key: str) -> tuple[Endpoint, str]:
        """Waits in the tracker's queue until `stop`, and returns a server with its ticket."""
        self.channel.silence = math.inf
        host, port, ticket = self._ask(_TrackerCode.REQUEST, key, "", 1)[1]
        server = Endpoint(host, port)
        # A loopback address is the tracker's own machine, which we may know by another name.
        return (Endpoint(self._endpoint.host, port) if server.is_loopback else server), ticket

    def register(self, key: str, host: str | None, port: int) -> None:
        """Without a host, the tracker hands out the address that it sees."""
        self._ask(_TrackerCode.UPDATE_INFO, {"key": f"server:{key}", "addr": [host, port]})

    def offer(self, key: str, host: str | None, port: int, ticket: str) -> None:
        self._ask(_TrackerCode.PUT, key, [port, ticket], host)

    def unclaimed_tickets(self) -> list[str]:
        return list(self._ask(_TrackerCode.PENDING_TICKETS))

    def _ask(self, *message: object) -> Any:
        self.channel.send(sized(json.dumps(message)))
        try:
            return json.loads(self.channel.receive_sized(self.channel.receive_int(), 2**24))
        except ValueError:
            raise Lost("it sent something other than TVM's protocol") from None
