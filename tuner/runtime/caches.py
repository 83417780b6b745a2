"""The memory of a cache that a library extends in place, and the arrays that show it."""

import math
import mmap
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

_claiming = threading.Lock()


class _CacheMemory(mmap.mmap):
    """Room for the longest cache. The system gives it pages only as they are written.

    `views` are the arrays that show its first rows, the longest last. A slice keeps one alive.
    """

    views: list[weakref.ref[NDArray[Any]]]


class CacheLayout:
    """A cache at the sizes of one call. It ends up with `shape`, and `axis` lies outermost."""

    def __init__(self, shape: tuple[int, ...], dtype: str, axis: int, longest: int) -> None:
        row = (*shape[:axis], *shape[axis + 1 :])
        self.stored_shape, self._dtype = (shape[axis], *row), np.dtype(dtype)
        self._axis, self._axes = axis, (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
        self._capacity = max(longest * math.prod(row) * self._dtype.itemsize, 1)

    def extend(self, past: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """The rows that the library fills after `past`, and the read-only result that shows them.

        `past` stays where it is if it is a result, and no longer one in its memory is still in use.
        """
        memory: Any = past.base
        if type(memory) is _CacheMemory and len(memory) >= self._capacity:
            with _claiming:
                while memory.views and memory.views[-1]() is None:
                    memory.views.pop()
                stored, present = self._arrays_in(memory)
                if memory.views and memory.views[-1]() is past and past.strides == present.strides:
                    memory.views.append(weakref.ref(present))
                    return stored, present
        memory = _CacheMemory(-1, self._capacity, mmap.MAP_PRIVATE)
        stored, present = self._arrays_in(memory)
        stored[: past.shape[self._axis]].transpose(self._axes)[...] = past
        memory.views = [weakref.ref(present)]
        return stored, present

    def _arrays_in(self, memory: _CacheMemory) -> tuple[NDArray[Any], NDArray[Any]]:
        stored: NDArray[Any] = np.ndarray(self.stored_shape, self._dtype, memory)
        like = stored.transpose(self._axes)
        present: NDArray[Any] = np.ndarray(like.shape, self._dtype, memory, 0, like.strides)
        present.flags.writeable = False
        return stored, present
