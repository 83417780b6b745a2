"""Maps an exported library into the process, on top of TVM's runtime."""

import ctypes
import functools
import hashlib
import importlib
import importlib.util
import threading
from pathlib import Path

import tvm_ffi

from tuner.errors import InputError
from tuner.system.loader import LoadError, SharedObject

# Callers hold bare pointers to its functions, so each content is mapped once, and for good.
_mapped: dict[bytes, SharedObject] = {}
_mapping = threading.Lock()


def map_library(content: bytes, path: Path) -> SharedObject:
    digest = hashlib.sha256(content).digest()
    with _mapping:
        if digest not in _mapped:
            _load_tvm_runtime()
            try:
                library = SharedObject(content)
            except LoadError as reason:
                raise InputError(f"{path} does not load ({reason}); export it again") from None
            library.tvm_module()  # TVM fills in the library's pointers to its runtime
            _mapped[digest] = library
        return _mapped[digest]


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
