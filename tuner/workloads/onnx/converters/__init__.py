"""The converters of ONNX's operators, by family. Importing a file enters its own in the table."""

import importlib
import pkgutil

from tuner.workloads.onnx.table import CONVERTERS

__all__ = ["CONVERTERS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
