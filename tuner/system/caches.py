"""Caches that are bounded by the memory which their values take."""

from collections.abc import Callable
from typing import Any, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


def sized_cache(most_bytes: int, bytes_of: Callable[[V], int]) -> LRUCache[Any, V]:
    """A value over the bound is kept alone, since it is the dearest to make again."""
    return LRUCache(most_bytes, lambda value: min(bytes_of(value), most_bytes))
