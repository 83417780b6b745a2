"""The kinds of file that hold a workload. A reader is imported only when it is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class WorkloadFile:
    """A file that holds a workload, with its sizes.

    `member` is the NAME of `FILE.py:NAME`, and `outputs` are the tensors at which a model is cut.
    """

    path: Path
    member: str | None = None
    dims: Mapping[str, int] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkloadFormat:
    """A kind of file. `module` has its `read(file: WorkloadFile)`, and may need an extra.

    A reader that `cuts` stops at the file's `outputs`. The result of a quantized operator may be
    off by `steps` from that of the format's runtime.
    """

    module: str
    extra: str | None = None
    cuts: bool = False
    steps: int = 0


FORMATS = {
    ".py": WorkloadFormat("tuner.workloads.python_file"),
    ".onnx": WorkloadFormat("tuner.workloads.onnx.reader", extra="onnx", cuts=True, steps=1),
    ".pt2": WorkloadFormat("tuner.workloads.torch.reader", extra="torch"),
    ".tflite": WorkloadFormat("tuner.workloads.tflite.reader", extra="tflite"),
    # The reader answers the binary forms with the command that turns them into text.
    **dict.fromkeys((".mlir", ".mlirbc", ".tosa"), WorkloadFormat("tuner.workloads.tosa.reader")),
}
