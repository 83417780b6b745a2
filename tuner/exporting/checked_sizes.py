"""The sizes at which a library with ranges is checked."""

from collections.abc import Sequence

from search_spaces.ranges.buckets import Bucket
from search_spaces.ranges.tasks import Sizes
from search_spaces.sizes import SizeRange

# Primes, so that every tile has a remainder. Each range gets another.
_ODD_SIZES = (19, 13, 7, 5, 3)


def ends(ranges: Sequence[SizeRange]) -> list[Sizes]:
    """The lowest sizes and the highest, if there are ranges."""
    lows, highs = ({size.name: size.bounds[end] for size in ranges} for end in (0, 1))
    return [lows, highs] if ranges else []


def odd_inside(ranges: Sequence[SizeRange]) -> Sizes:
    """Small sizes between the ends, at which a whole model is quick to check."""
    sizes: dict[str, int] = {}
    for size in ranges:
        fitting = [
            n for n in _ODD_SIZES if size.low < n < size.high // 2 and n not in sizes.values()
        ]
        sizes[size.name] = fitting[0] if fitting else min(size.low + 1 | 1, size.high)
    return sizes


def within_buckets(buckets: Sequence[Bucket], ranges: Sequence[SizeRange]) -> list[Sizes]:
    """The sizes that each bucket was tuned at, and odd ones a little below. Not the ends."""
    lows = {size.name: size.low for size in ranges}
    found: list[Sizes] = []
    for bucket in buckets:
        odd = {name: max(min(n, n * 2 // 3 | 1), lows[name]) for name, n in bucket.tuned.items()}
        found += [sizes for each in (bucket.tuned, odd) if (sizes := {**lows, **each}) not in found]
    return [sizes for sizes in found if sizes not in ends(ranges)]
