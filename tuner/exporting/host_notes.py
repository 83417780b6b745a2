"""Says which tasks of an export run on an accelerator's host though they need not, and why."""

from collections import Counter
from collections.abc import Sequence

from db import Store
from db.records import BASELINE_SPACE, StoredTrial
from search_spaces.accelerator.host import HostSpace
from search_spaces.target import Target
from tuner.graph.task_graph import DistinctTask, Workload
from tuner.schedules.spaces import SpaceOptions

_ON_THE_HOST = (BASELINE_SPACE, HostSpace.name)


def host_notes(
    workload: Workload, target: Target, trials: Sequence[StoredTrial | None], store: Store | None
) -> tuple[str, ...]:
    """`trials` has the one that each task is exported with, or None where it gets a guess."""
    if target.accelerator is None:
        return ()
    spaces = SpaceOptions.parse("auto", target)
    missed, refused, on_host = [], [], 0
    for distinct, trial in zip(workload.tasks, trials, strict=True):
        if trial and trial.record.space not in _ON_THE_HOST:
            continue
        (selection,) = spaces.select([distinct.task], target)
        choice = next(iter(selection.chosen))
        if choice.name == HostSpace.name:
            refused.append(_line(distinct, next(iter(selection.refused.values()))))
            on_host += 1
        elif trial and store:
            tried = store.trials(trial.scope, *choice.stored_as(target))
            missed.append(_line(distinct, _why_lost(tried)))
            on_host += 1
    if on_host < len(trials):
        return tuple(missed)
    return ("Nothing runs on the accelerator.", *(missed or refused))


def _line(distinct: DistinctTask, reason: str) -> str:
    return f"{distinct.record.label} runs on the host: {reason}."


def _why_lost(tried: Sequence[StoredTrial]) -> str:
    if not tried:
        return "no trial on the accelerator was made; tune it again"
    if any(trial.record.status == "ok" for trial in tried):
        return "that was faster than each trial on the accelerator"
    faults = Counter(f"{trial.record.status}: {trial.record.error}" for trial in tried)
    return f"every trial on the accelerator failed ({faults.most_common(1)[0][0]})"
