"""Arrays that a kernel may be given: aligned, and between zones that show a stray write."""

import math
import os

import numpy as np
import tvm

from search_spaces.workarounds import view_as
from tuner.checking.error_bounds import Array, numpy_type

ALIGNMENT = 64
GUARD_BYTES = 4096


class GuardedArray:
    """`array` and `tensor` are two views of the same memory, which starts as NaN or -1."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        size = math.prod(shape) * numpy_type(dtype).itemsize
        memory = np.full(size + 2 * GUARD_BYTES + ALIGNMENT, 0xFF, np.uint8)
        start = GUARD_BYTES + -(memory.ctypes.data + GUARD_BYTES) % ALIGNMENT
        self._bytes = memory[start : start + size]
        self._guards = memory[:start], memory[start + size :]
        # Random, so that a copy which overruns two arrays alike still changes the zone.
        self._patterns = [os.urandom(guard.size) for guard in self._guards]
        for guard, pattern in zip(self._guards, self._patterns, strict=True):
            guard[:] = np.frombuffer(pattern, np.uint8)
        self.array: Array = self._bytes.view(numpy_type(dtype)).reshape(shape)
        # NumPy cannot export bfloat16, so every array crosses as bytes.
        self._owner = tvm.runtime.from_dlpack(self._bytes)
        self.tensor = view_as(self._owner, shape, dtype)

    @classmethod
    def holding(cls, values: Array) -> "GuardedArray":
        guarded = cls(values.shape, str(values.dtype))
        guarded.array[...] = values
        return guarded

    def holds(self, values: Array) -> bool:
        return bool(np.array_equal(self._bytes, values.reshape(-1).view(np.uint8)))

    def breach(self) -> str | None:
        """Where a write went outside the array, if one did."""
        sides = ("before the start", "past the end")
        for side, guard, pattern in zip(sides, self._guards, self._patterns, strict=True):
            if guard.tobytes() != pattern:
                return side
        return None
