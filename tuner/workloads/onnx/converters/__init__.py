"""The converters of ONNX's operators, by family. Importing a file enters its own in the table."""

import importlib
import pkgutil

from tuner.workloads.onnx.table import CONVERTERS, MICROSOFT

__all__ = ["CONVERTERS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

# onnxruntime had these before ONNX did, and exports for older opsets use its domain.
for _name in ("GatherND", "GridSample", "Range", "Trilu"):
    CONVERTERS[MICROSOFT, _name] = CONVERTERS["", _name]
