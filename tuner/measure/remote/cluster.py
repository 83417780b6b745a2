"""Builds on a Dask cluster. Dask places each step, and moves it if its worker is lost."""

import contextlib
import logging
import pickle
import threading
import time
from asyncio import CancelledError
from collections.abc import Callable
from typing import Any, TypeVar

from db.location import hide_passwords
from tuner.errors import InputError
from tuner.measure.builder import Pool, local_pool
from tuner.measure.remote.address import parse_endpoint
from tuner.measure.remote.channel import CONNECT_SECONDS
from tuner.measure.remote.cluster_worker import build_step, releases
from tuner.system.faults import Abandoned, Fault
from tuner.system.limits import Limits, Stop

T = TypeVar("T")
_log = logging.getLogger("tuner")
_POLL_SECONDS = 0.2
_MOST_THREADS = 64
#: A step that has waited this long makes us look whether the cluster is still there.
_SECONDS_BETWEEN_LOOKS = 3.0
_SECONDS_BEFORE_TELLING = 15.0
#: After a failure, builds stay on this machine for this long.
_SECONDS_AWAY = 15.0


def open_cluster_pool(address: str, limits: Limits | None = None) -> Pool:
    """Raises InputError if there is no Dask scheduler at the address, or it has no fit worker."""
    limits = limits or Limits()
    scheme, _, place = address.strip().rpartition("://")
    if scheme not in ("", "tcp", "tls") or parse_endpoint(place.rstrip("/")) is None:
        shown = hide_passwords(address)
        raise InputError(f"--cluster {shown!r} is not an address; write tcp://HOST:8786")
    try:
        import distributed
    except ImportError:
        raise InputError(
            "--cluster needs Dask; in the clone, run: pip install '.[cluster]'"
        ) from None
    # It would print a traceback for each fault that is dealt with here.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    address = f"{scheme or 'tcp'}://{place.rstrip('/')}"
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except Exception:
        raise InputError(
            f"no Dask scheduler answers at {address}; check --cluster, or start one: dask scheduler"
        ) from None
    pool = ClusterPool(client, address, limits)
    with contextlib.ExitStack() as on_error:
        on_error.callback(pool.close)
        pool.require_workers()
        on_error.pop_all()
    return pool


class ClusterPool:
    """A pool of Dask workers.

    What the cluster fails to do is built on this machine, and is never a candidate's fault.
    """

    def __init__(self, client: Any, address: str, limits: Limits) -> None:
        self.size, self.here = 1, local_pool()
        self._client, self._address, self._limits = client, address, limits
        self._releases = releases()
        self._away_until = self._told_until = 0.0
        self._is_away = False

    def require_workers(self) -> None:
        patience, began, has_told = self._limits.patience, time.monotonic(), False
        while not (threads := self._count_threads()):
            if time.monotonic() - began > patience:
                raise InputError(
                    f"the cluster at {self._address} has no worker; "
                    f"start one: dask worker {self._address}"
                )
            if not has_told:
                _log.warning("Waiting up to %.0f s for a worker at %s", patience, self._address)
            has_told = True
            time.sleep(_POLL_SECONDS)
        self.size = min(max(threads, self.here.size), _MOST_THREADS)
        found = {}
        with contextlib.suppress(OSError):  # each step makes the same check
            found = self._client.run(releases, on_error="return", callback_timeout=CONNECT_SECONDS)
        for worker, answer in found.items():
            if isinstance(answer, str | ImportError) and answer != self._releases:
                raise InputError(
                    f"the Dask worker at {worker} has other releases than this machine; "
                    f"install these there: {self._releases}"
                )

    def call(self, seconds: float, stop: Stop, function: Callable[..., T], *arguments: Any) -> T:
        stop.check()
        if time.monotonic() < self._away_until:
            return self.here.call(seconds, stop, function, *arguments)
        step = pickle.dumps((function, arguments))
        try:
            reply = pickle.loads(self._ask(seconds, stop, step))
        except Abandoned:
            raise
        except (Exception, CancelledError) as error:
            self._go_without(error)
            return self.here.call(seconds, stop, function, *arguments)
        self._is_away = False
        if isinstance(reply, Fault):
            raise reply
        return reply

    def close(self) -> None:
        self.here.close()
        with contextlib.suppress(Exception):
            self._client.close(timeout=2)

    def _ask(self, seconds: float, stop: Stop, step: bytes) -> bytes:
        """The step's own limit is kept by the worker, so time in Dask's queue does not count."""
        if self._is_away:
            self._require_alive()
        future = self._client.submit(build_step, self._releases, seconds, step, pure=False)
        done, began = threading.Event(), time.monotonic()
        limit, next_look = self._limits.patience + 2 * seconds, _SECONDS_BETWEEN_LOOKS
        try:
            future.add_done_callback(lambda _: done.set())
            while not done.wait(_POLL_SECONDS):
                stop.check()
                waited = time.monotonic() - began
                if waited > limit:
                    raise TimeoutError(f"a build got no answer for {limit:.0f} s")
                if waited > next_look:
                    next_look = waited + _SECONDS_BETWEEN_LOOKS
                    self._require_alive()
                if waited > _SECONDS_BEFORE_TELLING and time.monotonic() > self._told_until:
                    self._told_until = time.monotonic() + limit
                    _log.warning("Waiting up to %.0f s for a build at %s", limit, self._address)
            return future.result(timeout=self._limits.patience)
        finally:
            future.release()

    def _require_alive(self) -> None:
        if not self._count_threads():
            raise ConnectionError("no worker can be reached")

    def _count_threads(self) -> int:
        try:
            return sum(self._client.nthreads(callback_timeout=CONNECT_SECONDS).values())
        except Exception:
            return 0

    def _go_without(self, error: BaseException) -> None:
        was_away, self._is_away = self._is_away, True
        self._away_until = time.monotonic() + _SECONDS_AWAY
        if not was_away:
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
            _log.warning("Building here until the cluster at %s works: %s", self._address, reason)
