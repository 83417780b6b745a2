"""Chooses points that are predicted to be fast, and unlike those that were tried."""

import numpy as np
from numpy.typing import NDArray

# How much of a point's uncertainty is left after one noisy trial of that very point.
_NOISE = 0.15


def choose_diverse(
    costs: NDArray[np.float64],
    features: NDArray[np.float32],
    tried: NDArray[np.float32],
    count: int,
    exploration: float,
) -> list[int]:
    """The positions in `costs` of the `count` points with the least lower confidence bounds.

    A point's bound is its cost less `exploration` times its deviation in a Gaussian process. That
    depends on where the trials are and not on their results, so each choice counts at once, and a
    batch is not four of a kind.
    """
    every = np.vstack([features, tried.reshape(-1, features.shape[1])]).astype(np.float64)
    every /= np.maximum(np.ptp(every, axis=0), 1e-9)
    distances = np.abs(every[:, None] - every[None]).sum(axis=2)
    covariance = np.exp(-distances / max(distances.mean(), 1e-9))

    def observe(i: int) -> None:
        covariance[...] -= np.outer(covariance[i], covariance[i]) / (covariance[i, i] + _NOISE)

    for i in range(len(costs), len(every)):
        observe(i)
    chosen: list[int] = []
    for _ in range(min(count, len(costs))):
        scores = costs - exploration * np.sqrt(covariance.diagonal()[: len(costs)])
        scores[chosen] = np.inf
        chosen.append(int(np.argmin(scores)))
        observe(chosen[-1])
    return chosen
