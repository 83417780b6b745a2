"""The content of a `.tflite` file as plain data, checked as far as that needs no operator."""

import inspect
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from tuner.errors import InputError
from tuner.graph.integer.scales import Array
from tuner.workloads.refusals import check_not_mislabelled

NUMPY_TYPES = ("float16", "float32", "int8", "uint8", "int16", "int32", "int64")
LARGEST_RANK = 8


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """A tensor of the file. `scales` is empty unless quantized. Several lie along `axis`."""

    name: str
    shape: tuple[int, ...]
    open_axes: tuple[int, ...]
    dtype: str
    data: Array | None
    scales: Array
    zero_points: Array
    axis: int
    is_state: bool
    is_sparse: bool

    @property
    def scale(self) -> Any:
        """A float32: LiteRT combines some scales in that precision, and it shows in the results."""
        return self.scales[0]

    @property
    def zero_point(self) -> int:
        return int(self.zero_points[0]) if self.zero_points.size else 0


@dataclass(frozen=True, eq=False)
class OperatorInfo:
    """An operator of the file. A missing input is None. `options` have the schema's names.

    The inputs of `TRANSPOSE_CONV` are put in a convolution's order, with the result's shape last.
    """

    name: str
    inputs: tuple[TensorInfo | None, ...]
    outputs: tuple[TensorInfo, ...]
    intermediates: tuple[TensorInfo, ...]
    options: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class TfliteModel:
    """The first graph of a TFLite file."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    operators: tuple[OperatorInfo, ...]


def damaged(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a valid TFLite model ({reason}); download or convert it again"
    )


def load_model(path: Path) -> TfliteModel:
    check_not_mislabelled(path, "a TFLite model")
    content = path.read_bytes()
    if content[4:8] != b"TFL3":
        raise damaged(path, "it lacks the identifier TFL3")
    try:
        return _Decoder(path, content).model()
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise damaged(path, "it is cut short or garbled") from error


@cache
def names_in(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


class _Decoder:
    """A reader of the flatbuffer's tables."""

    def __init__(self, path: Path, content: bytes) -> None:
        self._path, self._content = path, content
        self._root = tflite.Model.GetRootAs(content)
        if not self._root.SubgraphsLength():
            raise damaged(path, "it holds no graph")
        self._graph = self._root.Subgraphs(0)
        self._tensors: dict[int, TensorInfo] = {}

    def model(self) -> TfliteModel:
        graph = self._graph
        operators = [self._operator(graph.Operators(i)) for i in range(graph.OperatorsLength())]
        inputs, outputs = (self._tensors_in(graph, field) for field in ("Inputs", "Outputs"))
        return TfliteModel(inputs, outputs, tuple(operators))

    def _operator(self, operator: Any) -> OperatorInfo:
        code = _entry(self._root, "OperatorCodes", operator.OpcodeIndex())
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        name = names_in(tflite.BuiltinOperator).get(number, f"builtin operator {number}")
        if name == "CUSTOM":
            name = f"{_text(code.CustomCode())} (custom)"
        inputs = [
            None if i == -1 else self._tensor(i) for i in _vector(operator, "Inputs").tolist()
        ]
        if name == "TRANSPOSE_CONV":
            inputs = [[*inputs, None][i] for i in (2, 1, 3, 0)]
        others = (self._tensors_in(operator, field) for field in ("Outputs", "Intermediates"))
        outputs, intermediates = others
        return OperatorInfo(name, tuple(inputs), outputs, intermediates, _options(operator))

    def _tensors_in(self, table: Any, field: str) -> tuple[TensorInfo, ...]:
        return tuple(map(self._tensor, _vector(table, field).tolist()))

    def _tensor(self, position: int) -> TensorInfo:
        if position not in self._tensors:
            self._tensors[position] = self._decoded(
                _entry(self._graph, "Tensors", position), position
            )
            self._check_quantization(self._tensors[position])
        return self._tensors[position]

    def _decoded(self, tensor: Any, position: int) -> TensorInfo:
        name, shape = _text(tensor.Name()) or f"tensor{position}", _vector(tensor, "Shape")
        if len(shape) > LARGEST_RANK or (shape < 0).any():
            raise damaged(self._path, f"tensor {name} has a negative size or too many axes")
        dtype = names_in(tflite.TensorType).get(tensor.Type(), "unknown").lower()
        raw, data, is_sparse = self._bytes_of(tensor.Buffer()), None, tensor.Sparsity() is not None
        if raw.size and dtype in NUMPY_TYPES and not is_sparse:
            if raw.size != math.prod(shape.tolist()) * np.dtype(dtype).itemsize:
                raise damaged(self._path, f"the data of tensor {name} does not fill its shape")
            data = raw.view(dtype).reshape(shape)
        # A float tensor may keep the range that calibration saw.
        quantization = None if "float" in dtype else tensor.Quantization()
        return TensorInfo(
            name,
            tuple(shape.tolist()),
            tuple(np.flatnonzero(_vector(tensor, "ShapeSignature")[: len(shape)] < 0).tolist()),
            dtype,
            data,
            _vector(quantization, "Scale"),
            _vector(quantization, "ZeroPoint"),
            quantization.QuantizedDimension() if quantization else 0,
            bool(tensor.IsVariable()),
            is_sparse,
        )

    def _bytes_of(self, position: int) -> Array:
        buffer = _entry(self._root, "Buffers", position)
        if buffer.Offset() <= 1:
            return _vector(buffer, "Data")
        if buffer.Offset() + buffer.Size() > len(self._content):
            raise damaged(self._path, "its weights lie past the end of the file")
        return np.frombuffer(self._content, np.uint8, buffer.Size(), buffer.Offset())

    def _check_quantization(self, tensor: TensorInfo) -> None:
        count, shape, zeros = tensor.scales.size, tensor.shape, tensor.zero_points
        if not count or tensor.dtype not in NUMPY_TYPES:
            return
        limits = np.iinfo(tensor.dtype)
        # The scale of a bias is never read, and that of a pruned channel can underflow to 0.
        is_valid = (tensor.scales >= 0) if tensor.data is not None else (tensor.scales > 0)
        if not (is_valid & np.isfinite(tensor.scales)).all():
            fault = "a scale that is not a positive number"
        elif zeros.size != count:
            fault = f"{count} scales and {zeros.size} zero points"
        elif not limits.min <= zeros.min() <= zeros.max() <= limits.max:
            fault = f"a zero point outside {tensor.dtype}"
        elif count > 1 and not 0 <= tensor.axis < len(shape):
            fault = f"quantized_dimension {tensor.axis}, which its shape {list(shape)} lacks"
        elif count > 1 and shape[tensor.axis] != count:
            fault = f"{count} scales for {shape[tensor.axis]} channels"
        else:
            return
        raise InputError(
            f"{self._path} has invalid quantization data: tensor {tensor.name} has {fault}; "
            "convert the model again with a current converter"
        )


def _entry(table: Any, field: str, position: int) -> Any:
    """The generated accessors check no bounds."""
    if not 0 <= position < getattr(table, f"{field}Length")():
        raise IndexError(field)
    return getattr(table, field)(position)


def _vector(table: Any, field: str) -> Array:
    is_empty = table is None or not getattr(table, f"{field}Length")()
    return np.empty(0, np.int32) if is_empty else getattr(table, f"{field}AsNumpy")()


def _text(name: bytes | None) -> str:
    text = (name or b"").decode(errors="replace")
    return "".join(letter if letter.isprintable() else "?" for letter in text)


def _options(operator: Any) -> dict[str, Any]:
    table = operator.BuiltinOptions()
    kind = getattr(
        tflite, names_in(tflite.BuiltinOptions).get(operator.BuiltinOptionsType(), ""), None
    )
    if table is None or kind is None:
        return {}
    options = kind()
    options.Init(table.Bytes, table.Pos)
    return {
        name.removesuffix("AsNumpy"): getter(options)
        for name, getter in vars(kind).items()
        if inspect.isfunction(getter) and getter.__code__.co_argcount == 1
    }
