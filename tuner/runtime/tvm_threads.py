"""Makes sure that TVM's thread pool has as many workers as a library of format 1 asks for.

Each calling thread has a pool of its own, whose size is fixed at first use: by default, half the
CPUs. We make it as large as the process may use, and each library launches only its own count.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import tvm_ffi

_SHARE_ALL_CORES = -3


class _Pool(threading.local):
    """The calling thread's TVM thread pool, as far as we know it."""

    size = 0
    is_inherited = False
    stand_in: ThreadPoolExecutor | None = None
    stand_in_size = 0


_pool = _Pool()


def with_threads(function: Callable[..., int], threads: int) -> Callable[..., int]:
    """`function`, called where at least `threads` workers are ready."""
    if threads == 1:
        return function
    current_size = tvm_ffi.get_global_func("runtime.NumThreads")

    def call(*args: object) -> int:
        # Other users of TVM in this thread may have shrunk the pool since the last call.
        if _pool.size >= threads and current_size() >= threads:
            return function(*args)
        if not _pool.is_inherited and not 0 < _pool.size < threads:
            _pool.size = _configure(threads)
            if _pool.size >= threads:
                return function(*args)
        # This thread's pool was made too small and cannot grow, but a new thread gets a new pool.
        if _pool.stand_in is None or _pool.stand_in_size < threads:
            _pool.stand_in = ThreadPoolExecutor(1, initializer=_configure, initargs=(threads,))
            _pool.stand_in_size = threads
        return _pool.stand_in.submit(function, *args).result()

    return call


def _configure(threads: int) -> int:
    # TVM sizes a new pool by the length of this list, and keeps its workers on these CPUs. Left
    # alone, it would bind them to CPUs outside the process's affinity.
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    cpus += cpus[:1] * (threads - len(cpus))
    tvm_ffi.get_global_func("runtime.config_threadpool")(_SHARE_ALL_CORES, 0, cpus)
    return int(tvm_ffi.get_global_func("runtime.NumThreads")())


def _forget_workers() -> None:
    # A forked child inherits the pool without its workers, and would wait for them for ever.
    _pool.size, _pool.is_inherited, _pool.stand_in = 0, True, None


os.register_at_fork(after_in_child=_forget_workers)
