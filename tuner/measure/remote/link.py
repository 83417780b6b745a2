"""Gets a session with a device, gives it up when others want one, and gets the next."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

from tuner.errors import InputError
from tuner.measure.remote.channel import Lost, Unusable
from tuner.measure.remote.connection import Connection, equip
from tuner.measure.remote.hardware import Hardware
from tuner.measure.remote.session import RemoteError
from tuner.measure.remote.sources import SessionSource
from tuner.system.faults import Abandoned, DeviceLost
from tuner.system.limits import Limits, Stop

_log = logging.getLogger("tuner")
_STEP_SECONDS = 0.3
_SECONDS_BEFORE_TELLING, _SECONDS_BETWEEN_TELLING = 2.0, 30.0
#: A device that loses this many connections without finishing one trial is given up.
_MOST_LOSSES = 6
#: How long a session is ours before a waiting client is let in. Slow uploads lengthen this lease.
LEASE_SECONDS, _LONGEST_LEASE_SECONDS = 2.0, 30.0
#: A stock server cannot say whether a client waits, so we leave this often to let any in.
BLIND_LEASE_SECONDS = 10.0


class Link:
    """A run's hold on one remote device, across any number of sessions.

    A thread of its own waits in the queue, so that our place outlasts a batch. `refusal` is set
    if a retry is unlikely to help. Once `hardware` is set, no other kind is accepted.
    """

    def __init__(self, source: SessionSource, cc: str | None, limits: Limits) -> None:
        self.source = source
        self.connection: Connection | None = None
        self.hardware: Hardware | None = None
        self._stage, self._failure, self._failed_at = "no answer", "", -math.inf
        self.refusal: str | None = None
        self._cc, self._limits = cc, limits
        self._closing, self._in_use = Stop(), threading.RLock()
        self._needed, self._ready = threading.Event(), threading.Event()
        self._arriving, self._failures = threading.Lock(), 0
        self._losses, self._has_result, self._told_at = 0, False, -math.inf
        self._waiting_since = self._connected_at = self._used_at = self._next_look = 0.0
        self._ask_for_session()
        self._thread = threading.Thread(target=self._attend, daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def using(self, stop: Stop) -> Iterator[Connection]:
        """Waits for a session. Raises DeviceLost once the device has been away for too long."""
        with self._in_use:
            self._ask_for_session()
            while self._losses < _MOST_LOSSES and not self._ready.wait(0.02):
                stop.check()
                if not self.is_worth_waiting_for():
                    break
            if (connection := self.connection) is None:
                raise DeviceLost(f"{self.giving_up}, then run the same command to go on")
            connection.session.channel.stop = stop
            try:
                yield connection
            finally:
                self._used_at = time.monotonic()
                if connection is self.connection and not connection.session.channel.is_open:
                    self.end_session()

    def is_worth_waiting_for(self) -> bool:
        """Also tells the user about a wait that is getting long."""
        now, patience = time.monotonic(), self._limits.patience
        waited = now - self._waiting_since
        is_news = now - self._told_at > _SECONDS_BETWEEN_TELLING
        if _SECONDS_BEFORE_TELLING < waited < patience and is_news:
            self._told_at = now
            place = self.source.address
            _log.warning("Waiting up to %.0f s for %s: %s", patience, place, self.trouble)
        return waited < patience

    @property
    def trouble(self) -> str:
        """What is being waited for: the last failure, unless the next attempt has got stuck."""
        return self._failure if time.monotonic() - self._failed_at < 3 else self._stage

    @property
    def giving_up(self) -> str:
        tried = f"{self._limits.patience:.0f} s"
        if self._losses >= _MOST_LOSSES:
            tried = f"{self._losses} lost connections"
        return f"gave up on {self.source.address} after {tried}: {self.trouble}; free or restart it"

    def note_result(self) -> None:
        self._losses, self._has_result = 0, True

    def give_way(self) -> None:
        """Ends a lease that is over. Each yields at least one result, so that the run goes on."""
        with self._in_use:
            if self._has_result and self._is_lease_over():
                self.end_session()

    def end_session(self, loss: Exception | None = None) -> None:
        """The next session is asked for when one is needed."""
        self._ready.clear()
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.session.close()
        if loss is not None:
            self._losses += 1
            self._stage, self._failure, self._failed_at = str(loss), str(loss), time.monotonic()
            _log.warning("Lost %s (%s); its work will be done again", self.source.address, loss)

    def close(self) -> None:
        self._closing.set()
        self._needed.set()
        self._thread.join(2)
        self.end_session()

    def _ask_for_session(self) -> None:
        with self._arriving:
            if not (self._needed.is_set() or self.connection or self._losses >= _MOST_LOSSES):
                self._waiting_since = time.monotonic()
                self._needed.set()

    def _attend(self) -> None:
        with contextlib.suppress(Abandoned):
            while True:
                is_needed = self._needed.wait(_STEP_SECONDS)
                self._closing.check()
                if is_needed:
                    self._try_to_connect()
                elif self._in_use.acquire(blocking=False):
                    try:
                        if time.monotonic() - self._used_at > 1 and self._is_lease_over():
                            self.end_session()
                    finally:
                        self._in_use.release()

    def _is_lease_over(self) -> bool:
        now = time.monotonic()
        if self.connection is None or now < self._next_look:
            return False
        held, uploading = now - self._connected_at, self.connection.harness.upload_seconds
        if held < min(max(LEASE_SECONDS, 10 * uploading), _LONGEST_LEASE_SECONDS):
            return False
        self.connection.session.channel.stop = self._closing
        try:
            is_wanted = self.source.is_wanted(self.connection.session)
        except (Lost, RemoteError):
            return True
        self._next_look = now + max(_STEP_SECONDS, 20 * (time.monotonic() - now))
        return held > BLIND_LEASE_SECONDS if is_wanted is None else is_wanted

    def _try_to_connect(self) -> None:
        try:
            connection = self._connect()
        except (Lost, RemoteError, InputError) as error:
            self._failures += 1
            self._stage, self._failure, self._failed_at = str(error), str(error), time.monotonic()
            if isinstance(error, Unusable) and self._failures > 2:
                self.refusal = f"{error}; check the address, and that `tuner serve` runs there"
            elif isinstance(error, InputError):
                self.refusal = str(error)
            time.sleep(_STEP_SECONDS)
            return
        self._connected_at = self._used_at = time.monotonic()
        self._has_result = False
        with self._arriving:
            self._needed.clear()
            self.connection = connection
            self._ready.set()

    def _connect(self) -> Connection:
        def notify(trouble: str) -> None:
            self._stage = trouble

        # Our place in a queue is kept long after the run has gone on with other devices.
        session = self.source.open(10 * self._limits.patience, self._closing, notify)
        try:
            notify("it has answered, and its session is being set up")
            session.channel.silence = self._limits.silence
            connection = equip(session, self._cc)
            if self.hardware not in (None, connection.hardware):
                raise Lost(f"another kind of device answers there now, {connection.hardware.name}")
        except BaseException:
            session.close()
            raise
        return connection
