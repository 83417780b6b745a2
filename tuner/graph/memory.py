"""Refuses a workload that could never be run here, before anything tries to allocate it."""

import functools
import math
from collections.abc import Iterable

from search_spaces import ir
from search_spaces.sizes import largest
from tuner.errors import InputError
from tuner.system.machine import total_memory

# It is asked for at every tensor of a model, and takes several files to find out.
_present_memory = functools.cache(total_memory)


def check_fits_memory(what: str, buffers: Iterable[ir.Buffer]) -> None:
    needed = sum(math.prod(ir.shape_of(b)) * ir.bytes_per_element(ir.dtype_of(b)) for b in buffers)
    require_bytes(what, largest(needed), "for its tensors")


def require_bytes(what: str, needed: int, purpose: str) -> None:
    """Raises InputError if that is more than the machine has, or than its cgroup allows."""
    if needed > (present := _present_memory()):
        raise InputError(
            f"{what} needs {needed / 2**30:,.1f} GiB {purpose}, and this machine has "
            f"{present / 2**30:,.1f} GiB of memory; use smaller sizes"
        )
