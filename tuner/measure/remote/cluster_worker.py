"""What a Dask worker runs. Steps cross as bytes, so neither it nor the scheduler imports TVM."""

import pickle
import threading
from importlib import metadata

from tuner.errors import TunerError
from tuner.system.faults import Fault
from tuner.system.limits import Stop
from tuner.system.workers import Worker

_own = threading.local()


def releases() -> str:
    """Those on which a build's result depends, as pip takes them."""
    return " ".join(
        f"{name}=={metadata.version(name)}" for name in ("schedule-tuner", "apache-tvm")
    )


def build_step(wanted_releases: str, seconds: float, step: bytes) -> bytes:
    """The pickled result or Fault. It runs in a child process, whose crash costs Dask nothing."""
    if not hasattr(_own, "worker"):
        _own.worker, _own.releases = Worker(), releases()
    if _own.releases != wanted_releases:
        raise TunerError(f"a worker has {_own.releases}, and not {wanted_releases}")
    try:
        return _own.worker.run(seconds, Stop(), _run, step)
    except Fault as fault:
        return pickle.dumps(fault)


def _run(step: bytes) -> bytes:
    function, arguments = pickle.loads(step)
    return pickle.dumps(function(*arguments))
