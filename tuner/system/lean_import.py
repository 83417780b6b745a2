"""Shortens the start of our own processes. A program that imports us as a library is left alone."""

import gc
import sys
from typing import Any


class _NoTorchForTvm:
    """An import hook that keeps TVM from importing PyTorch. Anyone else who asks gets it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        specs = (getattr(sys.modules.get(each), "__spec__", None) for each in ("tvm", "tvm_ffi"))
        if name == "torch" and any(getattr(spec, "_initializing", False) for spec in specs):
            raise ImportError("PyTorch is left out while TVM is imported")


def shorten_imports() -> None:
    sys.meta_path.insert(0, _NoTorchForTvm)
    # Imports make a million lasting objects, which the collector would walk again and again.
    gc.set_threshold(50_000)
