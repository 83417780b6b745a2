"""Times several kernels against each other, on any device with a clock."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from tuner.measure.device import Executable, Timings
from tuner.measure.timing import SAMPLE_SECONDS
from tuner.system.faults import Fault

MIN_ROUNDS, MAX_ROUNDS = 5, 50
#: A call this long averages the noise out by itself.
VERY_LONG_CALL_SECONDS = 0.25


def compare_all(
    executables: Sequence[Executable],
    attempt: Callable[[list[Executable]], Mapping[Executable, Timings | Fault]],
) -> list[Timings | Fault]:
    """`attempt` gives the timings of all, or the fault of the first that fails."""
    results: dict[Executable, Timings | Fault] = {}
    crashed: set[Executable] = set()
    # A failure takes the process with it, so the rest start again without the culprit.
    while left := [each for each in dict.fromkeys(executables) if each not in results]:
        for each, result in attempt(left).items():
            if isinstance(result, Fault) and result.status == "crash" and each not in crashed:
                crashed.add(each)  # it is tried once more, as in a trial
            else:
                results[each] = result
    return [results[each] for each in executables]


def interleave(
    executables: list[Executable], seconds: float, time_round: Callable[[Executable, float], float]
) -> dict[Executable, Timings]:
    """`time_round(executable, seconds)` gives one figure from about that many seconds of calls."""
    rounds: dict[Executable, list[float]] = {each: [] for each in executables}
    share = min(max(seconds / len(executables) / 20, SAMPLE_SECONDS), 0.05)
    start, done, expected_end = time.monotonic(), 0, -math.inf
    fewest = MIN_ROUNDS
    while done < fewest or (done < MAX_ROUNDS and expected_end < seconds):
        # Rotated, so that no kernel always comes first.
        offset = done % len(executables)
        for each in executables[offset:] + executables[:offset]:
            rounds[each].append(time_round(each, share))
        done += 1
        if max(found[0] for found in rounds.values()) > VERY_LONG_CALL_SECONDS:
            fewest = 1
        expected_end = (time.monotonic() - start) * (done + 0.5) / done
    return {each: tuple(found) for each, found in rounds.items()}
