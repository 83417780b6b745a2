"""Has kernels timed on the thread pool that exports carry, and not on TVM's."""

import contextlib
import functools
import os
from pathlib import Path

from tuner.measure.object_code import link
from tuner.runtime.sources import runtime_source
from tuner.system.compiler import CompileError
from tuner.system.loader import SharedObject

#: Its workers run until the process ends, so its code must stay.
POOL_OPTIONS = ("-O2", "-fPIC", "-std=gnu11", "-Wl,-z,nodelete")


def pool_source() -> str:
    """C that defines `tuner_adopt_pool(threads)`."""
    adoption = Path(__file__).with_name("adopt_pool.c").read_text(encoding="utf-8")
    return f"#define _GNU_SOURCE\n#define TUNER_POOL_STAYS\n{runtime_source('pool.c')}{adoption}"


@functools.cache
def adopt_pool(compiler: str) -> None:
    """For a worker that times kernels. Without a compiler nothing is exported, and TVM's serves."""
    threads = int(os.environ.get("TVM_NUM_THREADS", "1"))
    if threads > 1:
        with contextlib.suppress(CompileError):
            code = link([compiler], "pool.c", pool_source().encode(), *POOL_OPTIONS)
            SharedObject(code).symbols.tuner_adopt_pool(threads)
