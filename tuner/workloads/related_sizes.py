"""Works out a size that follows from others, where a model's file only gives it a name.

A decoder's mask is `total` long, and nothing but its use says that this is `past + seq`. So the
model is read with each likely formula for such a size, until one fits.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from search_spaces.sizes import SizeRange, bounds_of, is_ranged
from tuner.errors import InputError
from tuner.graph.operator_graph import OperatorGraph
from tuner.graph.operators.movement import Concat
from tuner.workloads.dims import OpenSizes, size_of_formula

_MOST_TRIES = 4

Read = TypeVar("Read")


def read_with_related_sizes(
    read: Callable[[Mapping[str, int]], Read], sizes: Mapping[str, int]
) -> Read:
    """Raises the error of the sizes as they were given, if no formula mends it."""
    try:
        return read(sizes)
    except OpenSizes as error:
        formulas = {name: size_of_formula(name, sizes) for name in error.names}
        if found := {name: size for name, size in formulas.items() if size is not None}:
            return read_with_related_sizes(read, {**sizes, **found})
        first, names = error, error.names if len(error.names) == 1 else []
    except InputError as error:
        first, names = error, []  # type: ignore[assignment]
    guesses = _sums_for(names[0], sizes) if names else _ties_among(sizes)
    for name, size in itertools.islice(guesses, _MOST_TRIES):
        try:
            result = read({**sizes, name: size})
        except InputError:
            continue
        if not names or _joins_to(result, size):
            return result
    raise first


def _sums_for(name: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """The sums of two sizes, of which one at least is a range. The longest come first."""
    sums = {a + b: None for a, b in itertools.combinations(sizes.values(), 2) if is_ranged(a, b)}
    return ((name, total) for total in sorted(sums, key=lambda n: -bounds_of(n)[1]))


def _ties_among(sizes: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """For a range that is really another, or a sum of two: one whose own bounds allow that."""
    ranges = [
        size for name, size in sizes.items() if isinstance(size, SizeRange) and size.name == name
    ]
    for size in sorted(ranges, key=lambda each: each.high)[::-1]:
        others = {name: each for name, each in sizes.items() if each != size}
        same = [(size.name, each) for each in others.values() if bounds_of(each) == size.bounds]
        sums = [pair for pair in _sums_for(size.name, others) if bounds_of(pair[1])[1] <= size.high]
        yield from (*same, *sums)


def _joins_to(read: object, size: int) -> bool:
    """Whether the model itself makes an axis of this size. A lookup would accept any."""
    return isinstance(read, OperatorGraph) and any(
        isinstance(node.operator, Concat)
        and read.types[node.results[0]].shape[node.operator.axis] == size
        for node in read.nodes
    )
