"""Each model format's own runtime, which runs in a process of its own and keeps every tensor."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from cachetools import LRUCache

from tuner.checking.error_bounds import Array
from tuner.system.faults import Fault
from tuner.system.limits import Stop
from tuner.system.workers import Worker

_CACHED_BYTES = 256 * 2**20


@dataclass(frozen=True)
class FormatRuntime:
    """The runtime of a format. The extra called `extra` installs its `package`.

    `module` has `open_model(path, names)`, which returns a function from the inputs, by name, to a
    `RuntimeTensor` for each of those names that the model has.
    """

    name: str
    package: str
    extra: str
    module: str


RUNTIMES = {
    ".onnx": FormatRuntime("onnxruntime", "onnxruntime", "onnx", f"{__package__}.onnx_runtime"),
    ".pt2": FormatRuntime("PyTorch", "torch", "torch", f"{__package__}.torch_runtime"),
    ".tflite": FormatRuntime("LiteRT", "ai-edge-litert", "tflite", f"{__package__}.litert"),
}
#: Why a model format has none.
WITHOUT_RUNTIME = {".mlir": "TOSA's reference model cannot be installed beside this package"}


class RuntimeTensor(NamedTuple):
    """A tensor as a runtime computed it. The format lets a quantized one be off by `steps`."""

    values: Array
    steps: int = 0


RunModel: TypeAlias = Callable[[Mapping[str, Array]], Mapping[str, RuntimeTensor]]


class TensorFacts(NamedTuple):
    """What is known of a `RuntimeTensor` without fetching it."""

    shape: tuple[int, ...]
    dtype: str
    steps: int


class RuntimeFailed(Exception):
    """The error for a runtime that is missing, or cannot run a model. Its text says which."""


class RuntimeProcess:
    """A model that is open in its runtime. Each step there may take `seconds`."""

    def __init__(
        self, runtime: FormatRuntime, path: Path, names: Sequence[str], seconds: float
    ) -> None:
        self._runtime, self._model, self._seconds = runtime, (path, tuple(names)), seconds
        self._worker = Worker()
        self._fetched: LRUCache[str, Array] = LRUCache(_CACHED_BYTES, lambda array: array.nbytes)
        self.facts: Mapping[str, TensorFacts] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.close()

    @property
    def name(self) -> str:
        """With its version, if that is known."""
        try:
            return f"{self._runtime.name} {metadata.version(self._runtime.package)}"
        except metadata.PackageNotFoundError:
            return self._runtime.name

    def run(self, inputs: Mapping[str, Array]) -> None:
        """Raises RuntimeFailed."""
        self._fetched.clear()
        runtime, name = self._runtime, self._runtime.name
        call = _run, runtime.module, self._model, inputs
        try:
            self.facts = self._worker.call(
                self._seconds, Stop(), *call, lock="shared", raises=(ModuleNotFoundError,)
            )
        except ModuleNotFoundError:
            fix = f"in the clone, run: pip install '.[{runtime.extra}]'"
            raise RuntimeFailed(f"{name} is not installed; {fix}") from None
        except Fault as fault:
            raise RuntimeFailed(f"{name} cannot run this model ({fault})") from None

    def tensor(self, name: str) -> Array:
        """One of the last run's."""
        if (values := self._fetched.get(name)) is None:
            try:
                values = self._worker.call(self._seconds, Stop(), _tensor, name)
            except Fault as fault:
                raise RuntimeFailed(f"{self._runtime.name} ended early ({fault})") from None
            if values.nbytes <= _CACHED_BYTES:
                self._fetched[name] = values
        return values


_opened: dict[object, RunModel] = {}
_tensors: dict[str, RuntimeTensor] = {}


def _run(
    module: str, model: tuple[Path, Sequence[str]], inputs: Mapping[str, Array]
) -> dict[str, TensorFacts]:
    if model not in _opened:
        _opened[model] = importlib.import_module(module).open_model(*model)
    _tensors.clear()
    _tensors.update(_opened[model](inputs))
    return {
        name: TensorFacts(values.shape, str(values.dtype), steps)
        for name, (values, steps) in _tensors.items()
    }


def _tensor(name: str) -> Array:
    return _tensors[name].values
