"""Loads a library of format 1, which runs on TVM's runtime."""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import threading
from pathlib import Path

import tvm_ffi

from tuner.runtime.binding import Library
from tuner.runtime.manifest import Manifest
from tuner.runtime.tvm_threads import with_threads
from tuner.system.loader import SharedObject

# TVM's threads may outlive a call, so each content is mapped once, and for good.
_mapped: dict[bytes, SharedObject] = {}
_mapping = threading.Lock()


def load_on_tvm(content: bytes, manifest: Manifest) -> Library:
    digest = hashlib.sha256(content).digest()
    with _mapping:
        if digest not in _mapped:
            _load_tvm_runtime()
            library = SharedObject(content)
            library.tvm_module()  # TVM fills in the library's pointers to its runtime
            _mapped[digest] = library
    prepare, run = (
        with_threads(_mapped[digest].symbols[f"{manifest.symbol}_{part}"], manifest.threads)
        for part in ("prepare", "run")
    )
    return Library(manifest, prepare, run, {})


@functools.cache
def _load_tvm_runtime() -> None:
    if tvm_ffi.get_global_func("runtime.config_threadpool", allow_missing=True):
        return
    # `import tvm` would load the compiler too, which takes seconds.
    package = importlib.util.find_spec("tvm")
    runtime = Path((package and package.origin) or "").parent / "lib" / "libtvm_runtime.so"
    if runtime.is_absolute() and runtime.is_file():
        ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    else:
        importlib.import_module("tvm")
