"""How many times a kernel is run, whatever clock times it."""

import math
import statistics
import time
from collections.abc import Callable

from tuner.checking.kernel_check import CheckedKernel
from tuner.measure.device import Timings

SAMPLE_SECONDS = 0.002
#: How long a kernel is timed that is near the best. Those that may win are timed again.
NEAR_BEST_SECONDS = 0.012
#: Cold caches and first page faults are small beside a call this long.
LONG_CALL_SECONDS = 0.05
#: `sample(n)` is the mean seconds of n calls.
Sample = Callable[[int], float]


def time_checked(kernel: CheckedKernel, best: float | None) -> Timings:
    """Raises Fault if a kernel that may be the best is wrong after the calls that timed it."""
    timings = time_candidate(kernel.sample, kernel.first_cost, best)
    if len(timings) > 1:
        # A race, or scratch memory that is read before it is written, may spare the first call.
        kernel.recheck()
    return timings


def time_candidate(sample: Sample, first: float, best: float | None) -> Timings:
    """`first` is the seconds of the checked call."""
    if first > LONG_CALL_SECONDS:
        return (first,) if best is None or first > 1.5 * best else (first, sample(1))
    best = math.inf if best is None else best
    warm = sample(1)
    if warm > max(3 * best, SAMPLE_SECONDS):
        return (warm,)
    timings = [warm] if warm > SAMPLE_SECONDS else []
    latest, spent = warm, sum(timings)
    while len(timings) < 3 or (spent < NEAR_BEST_SECONDS and min(timings) < 1.5 * best):
        calls = calls_in(SAMPLE_SECONDS, latest)
        latest = sample(calls)
        timings.append(latest)
        spent += max(calls * latest, SAMPLE_SECONDS / 2)
        if min(timings) > 3 * best:
            break
    return tuple(timings)


def time_round(kernel: CheckedKernel, seconds: float) -> float:
    """One figure from about `seconds` of calls."""
    sample, first = kernel.sample, kernel.first_cost
    # The previous kernel has taken the caches.
    latest = sample(1) if first < LONG_CALL_SECONDS else first
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while not samples or time.perf_counter() < end:
        latest = sample(calls_in(SAMPLE_SECONDS, latest))
        samples.append(latest)
    return statistics.median(samples)


def time_calls(call: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    """The seconds of each call after a warm-up, for calls too long for Python's cost to show."""
    call()
    timings: list[float] = []
    while len(timings) < at_least or sum(timings) < seconds:
        start = time.perf_counter()
        call()
        timings.append(time.perf_counter() - start)
    return timings


def thread_pool_settings(threads: int) -> dict[str, str]:
    """The environment of a process that times kernels."""
    return {
        "TVM_NUM_THREADS": str(threads),
        # TVM would bind its threads to cores outside our affinity.
        "TVM_BIND_THREADS": "0",
        # Long enough to bridge a kernel's parallel loops, short enough to be asleep soon after.
        "TVM_THREAD_POOL_SPIN_COUNT": "20000",
    }


def calls_in(seconds: float, per_call: float) -> int:
    return math.ceil(seconds / max(per_call, 1e-8))
