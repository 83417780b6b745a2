"""Keeps a server on offer at its tracker, whatever happens to either."""

import logging
import secrets
import time

from tuner.measure.remote.address import Endpoint
from tuner.measure.remote.channel import Lost
from tuner.measure.remote.tracker import Tracker
from tuner.system.limits import Stop

_log = logging.getLogger("tuner")
_SECONDS_BETWEEN_LOOKS = 1.0
_SILENCE_SECONDS = 2.0
#: A client that was given our ticket and has not come after this long has gone.
_NO_SHOW_SECONDS = 5.0


class Registration:
    """A server's entry with a tracker.

    `host` is where clients should connect, or None for the address that the tracker sees.
    """

    def __init__(self, endpoint: Endpoint, key: str, host: str | None, port: int) -> None:
        self._endpoint, self._offer = endpoint, (key, host, port)
        self._tracker: Tracker | None = None
        self._ticket: str | None = None
        self._unclaimed_at = self._next_look = 0.0
        self._is_reachable: bool | None = None

    def redeem(self, ticket: str) -> bool:
        if ticket != self._ticket:
            return False
        self._ticket, self._next_look = None, 0.0
        return True

    def keep_up(self, *, is_free: bool) -> None:
        """To be called at least every second, and whenever a session ends."""
        is_due = is_free and self._ticket is None and self._tracker is not None
        if not is_due and time.monotonic() < self._next_look:
            return
        try:
            self._talk(is_free)
        except Lost as lost:
            self.close()
            if self._is_reachable is not False:
                _log.warning("Waiting for the tracker at %s: %s", self._endpoint, lost)
            self._is_reachable = False
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def close(self) -> None:
        tracker, self._tracker, self._ticket = self._tracker, None, None
        if tracker is not None:
            tracker.channel.close()

    def _talk(self, is_free: bool) -> None:
        key, is_new = self._offer[0], self._tracker is None
        if self._tracker is None:
            self._tracker = Tracker(self._endpoint, _SILENCE_SECONDS, Stop())
            self._tracker.register(*self._offer)
        if self._ticket in self._tracker.unclaimed_tickets():
            self._unclaimed_at = time.monotonic()
        is_stale = time.monotonic() - self._unclaimed_at > _NO_SHOW_SECONDS
        if is_free and (self._ticket is None or is_stale):
            self._ticket, self._unclaimed_at = f"{key}:{secrets.token_hex(8)}", time.monotonic()
            self._tracker.offer(*self._offer, self._ticket)
        if is_new:
            _log.warning("Registered with the tracker at %s as %r", self._endpoint, key)
            self._is_reachable = True
