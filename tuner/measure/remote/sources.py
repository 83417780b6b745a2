"""Where sessions come from: one server, or whichever a tracker has free."""

import threading
from collections.abc import Callable
from typing import Protocol

from tuner.errors import InputError
from tuner.measure.remote.address import Address, Endpoint
from tuner.measure.remote.channel import CONNECT_SECONDS, Channel, Lost, Unusable
from tuner.measure.remote.session import Session
from tuner.measure.remote.tracker import Tracker
from tuner.system.limits import Stop

#: A function of `tuner serve`, which says whether another client is in its queue.
IS_WANTED = "tuner.server.is_wanted"
#: Told what is being waited for.
Notify = Callable[[str], None]


class SessionSource(Protocol):
    """A place that sessions come from."""

    address: Address

    def count(self) -> int:
        """How many sessions it can have at once. Raises InputError if there is none."""

    def open(self, patience: float, stop: Stop, notify: Notify) -> Session:
        """Waits in any queue. Raises Lost."""

    def is_wanted(self, session: Session) -> bool | None:
        """Whether another client waits for the device, if that can be known."""


def source_of(address: Address) -> SessionSource:
    return _Tracked(address) if address.scheme == "tracker" else _Direct(address)


class _Direct:
    """One server, reached by its address."""

    def __init__(self, address: Address) -> None:
        self.address = address

    def count(self) -> int:
        return 1

    def open(self, patience: float, stop: Stop, notify: Notify) -> Session:
        channel = Channel(self.address.endpoint, patience, stop)
        notify("it is busy with another client, or has stopped answering")
        return Session(channel, self.address.key)

    def is_wanted(self, session: Session) -> bool | None:
        ask = session.function(IS_WANTED)
        return None if ask is None else bool(session.call(ask))


class _Tracked:
    """The servers that a tracker has under one key."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._own_requests: set[int] = set()

    def count(self) -> int:
        address = self.address
        try:
            with Tracker(address.endpoint, CONNECT_SECONDS, Stop()) as tracker:
                servers = tracker.census().servers
        except Lost as lost:
            raise InputError(f"{address}: {lost}; check the tracker's address") from None
        if not servers[address.key]:
            others = f"give one of its keys ({', '.join(sorted(servers))}), or " * bool(servers)
            raise InputError(
                f"the tracker at {address.endpoint} has no server with the key {address.key!r}; "
                f"{others}run tuner serve --tracker {address.endpoint} --key {address.key}"
            )
        return servers[address.key]

    def open(self, patience: float, stop: Stop, notify: Notify) -> Session:
        server, ticket = self._request(stop, notify)
        notify(f"the server at {server} does not answer")
        channel = Channel(server, patience, stop)
        try:
            return Session(channel, ticket)
        except Unusable as refusal:  # a ticket from before the server's restart, most likely
            raise Lost(f"{server}: {refusal}") from None

    def is_wanted(self, session: Session) -> bool:
        try:
            with Tracker(self.address.endpoint, 1.0, session.channel.stop) as tracker:
                return tracker.census().waiting[self.address.key] > len(self._own_requests)
        except Lost:
            return False  # without the tracker, we could not get the device back

    def _request(self, stop: Stop, notify: Notify) -> tuple[Endpoint, str]:
        key = self.address.key
        try:
            with Tracker(self.address.endpoint, CONNECT_SECONDS, stop) as tracker:
                count = tracker.census().servers[key]
                notify(f"no device is free ({count} registered with the tracker)")
                self._own_requests.add(threading.get_ident())
                return tracker.request(key)
        except Lost as lost:
            raise Lost(f"the tracker is gone: {lost}") from None
        finally:
            self._own_requests.discard(threading.get_ident())
