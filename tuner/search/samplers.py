"""The search strategies, by the name that `--search` gives them."""

import io
import pickle
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import cloudpickle
from optuna.samplers import BaseSampler, RandomSampler, TPESampler

from search_spaces.space import Params
from tuner.errors import InputError
from tuner.search.guided import GuidedSampler
from tuner.search.points import Points
from tuner.search.transfer_model import TransferModel

#: From a space's points, a seed, the points worth trying first and what other tasks have shown.
SamplerFactory: TypeAlias = Callable[
    [Points, int, Iterable[Params], TransferModel | None], BaseSampler
]

SAMPLERS: dict[str, SamplerFactory] = {
    "guided": GuidedSampler,
    "tpe": lambda _points, seed, *_: TPESampler(seed=seed, multivariate=True),
    "random": lambda _points, seed, *_: RandomSampler(seed=seed),
}


def sampler_factory(search: str | BaseSampler) -> SamplerFactory:
    if isinstance(search, BaseSampler):
        return lambda *_: _copy(search)
    if (name := str(search).strip().lower()) not in SAMPLERS:
        raise InputError(f"--search {search!r} is unknown; give {', '.join(SAMPLERS)}")
    return SAMPLERS[name]


class _SamplerPickler(cloudpickle.Pickler):
    """A pickler that gives the copy new locks, since genetic samplers hold some."""

    def reducer_override(self, value: Any) -> Any:
        for new_lock in (threading.Lock, threading.RLock):
            if isinstance(value, type(new_lock())):
                return new_lock, ()
        return super().reducer_override(value)


def _copy(sampler: BaseSampler) -> BaseSampler:
    """Each study needs its own, since a sampler remembers its study's parameters."""
    _SamplerPickler(stream := io.BytesIO()).dump(sampler)
    return pickle.loads(stream.getvalue())
