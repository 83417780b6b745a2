"""Decides whose results are exported: which target, device and thread count, and which trials."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace

from db import Store
from db.records import BASELINE_SPACE, Scope, StoredTrial
from tuner.errors import InputError


@dataclass(frozen=True)
class Setting:
    """A scope without its task. In what the user asked for, None stands for a flag left out."""

    target: str | None
    device: str | None
    threads: int | None

    def allows(self, other: "Setting") -> bool:
        return all(value in (None, vars(other)[key]) for key, value in vars(self).items())

    def scope(self, workload_id: str) -> Scope:
        assert self.target is not None and self.device is not None and self.threads is not None
        return Scope(workload_id, self.target, self.device, self.threads)

    @property
    def flags(self) -> list[str]:
        given = {key: value for key, value in vars(self).items() if value is not None}
        return [word for key, value in given.items() for word in (f"--{key}", str(value))]


def tuned_settings(store: Store, workload_ids: Sequence[str]) -> list[Setting]:
    """Those in which at least one of the tasks has a checked winner."""
    scopes = (scope for scope in store.scopes(workload_ids) if store.best(scope) is not None)
    return list(dict.fromkeys(Setting(s.target, s.device, s.threads) for s in scopes))


def choose_setting(tuned: Sequence[Setting], asked: Setting, default: Setting) -> Setting:
    """`default` is `asked` with its gaps filled in. It yields to the only tuned one that fits."""
    fitting = [setting for setting in tuned if asked.allows(setting)]
    if default in fitting or not fitting:
        return default
    if len(fitting) == 1:
        return fitting[0]
    same = {key: None for key in vars(asked) if len({vars(s)[key] for s in fitting}) == 1}
    choices = " or ".join(shlex.join(replace(setting, **same).flags) for setting in fitting)
    raise InputError(f"this workload was tuned in {len(fitting)} ways; choose with {choices}")


def choose_trial(store: Store, scope: Scope, winograd: bool) -> StoredTrial | None:
    """Only a trial that passed its check is ever chosen."""
    return store.best(scope, exclude_variants=() if winograd else ("winograd",))


def is_tuned(trial: StoredTrial | None) -> bool:
    """The function as it is written may be a task's best trial, but it is no tuned schedule."""
    return trial is not None and trial.record.space != BASELINE_SPACE
