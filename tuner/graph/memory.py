"""Refuses a workload that could never be run here, before anything tries to allocate it."""

import functools
import math
from collections.abc import Iterable

import psutil

from search_spaces import ir
from tuner.errors import InputError


def check_fits_memory(what: str, buffers: Iterable[ir.Buffer]) -> None:
    needed = sum(math.prod(ir.shape_of(b)) * ir.bytes_per_element(ir.dtype_of(b)) for b in buffers)
    present = _installed_memory()
    if needed > present:
        raise InputError(
            f"{what} needs {needed / 2**30:,.1f} GiB for its tensors, and this machine has "
            f"{present / 2**30:,.1f} GiB of memory; use smaller sizes"
        )


@functools.cache
def _installed_memory() -> int:
    return int(psutil.virtual_memory().total)
