"""The Relax operators that are not simply taken in TVM's own formulas.

Each gets the builder, the call and the values of its arguments: a buffer for a tensor, and a
tuple of ints for a shape. It returns None to leave the call to TVM after all.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from search_spaces import ir
from search_spaces.size_expressions import size_of
from search_spaces.sizes import is_ranged
from tuner.graph.builder import GraphBuilder
from tuner.graph.formulas import compute, load, numbered
from tuner.graph.operators.base import Operator
from tuner.graph.operators.products import Conv, MatMul
from tuner.graph.operators.reductions import (
    BatchNorm,
    LayerNorm,
)
from tuner.graph.operators.scan import Scan
from tuner.graph.operators.transposed import ConvTranspose
from tuner.graph.shapes import HALF_FLOATS, Span, Window, sum_dtype


def static_shape(ty: Any) -> tuple[int, ...] | None:
    """None unless each extent is a number or a ranged size."""
    try:
        return tuple(map(size_of, ty.shape.values))
    except (AttributeError, TypeError):
        return None


def _reshape(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    shape = static_shape(call.ty)
    return None if shape is None else builder.reshape(arguments[0], shape)


def _permute_dims(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    rank = len(arguments[0].shape)
    axes = reversed(range(rank)) if call.attrs.axes is None else call.attrs.axes
    return builder.transpose(arguments[0], [int(axis) % rank for axis in axes])


def _convolution(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    attrs, (x, w) = call.attrs, arguments
    image = "HW" if len(x.shape) == 4 else "W"
    if len(attrs.data_layout) != len(image) + 2 or not _has_usual_dtypes(call, arguments):
        return None
    is_transposed = str(call.op.name).endswith("_transpose")
    if is_transposed and (attrs.groups != 1 or is_ranged(*builder.shape(x))):
        return None

    def relaid(tensor: ir.Buffer, old: str, new: str) -> ir.Buffer:
        return builder.transpose(tensor, [str(old).index(letter) for letter in str(new)])

    x, w = relaid(x, attrs.data_layout, f"N{image}C"), relaid(w, attrs.kernel_layout, f"OI{image}")
    padding = list(map(int, attrs.padding))
    windows = [
        Window(taps, int(attrs.strides[i]), int(attrs.dilation[i]), *padding[i :: len(image)])
        for i, taps in enumerate(ir.shape_of(w)[2:])
    ]
    operator: Operator = Conv(tuple(windows))
    if is_transposed:
        extras = zip(windows, map(int, attrs.output_padding), strict=True)
        operator = ConvTranspose(tuple(replace(each, after=each.after - n) for each, n in extras))
    result = builder.cast(builder.add(operator, x, w), str(call.ty.dtype.dtype))
    return relaid(result, f"N{image}C", attrs.out_layout)


def _matmul(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    if not _has_usual_dtypes(call, arguments):
        return None
    return builder.cast(builder.add(MatMul(), *arguments), str(call.ty.dtype.dtype))


def _has_usual_dtypes(call: Any, arguments: Sequence[Any]) -> bool:
    """Our sums have the type of their operands, or a wider one, from which a half is rounded."""
    operands = {ir.dtype_of(argument) for argument in arguments}
    summed = {sum_dtype(dtype) for dtype in operands}
    result = str(call.ty.dtype.dtype)
    return summed == {sum_dtype(result) if result in HALF_FLOATS else result}


def _batch_norm(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    attrs, (x, *statistics) = call.attrs, arguments
    if attrs.training or not (attrs.center and attrs.scale):
        return None
    result = builder.add(BatchNorm(int(attrs.axis), float(attrs.epsilon)), x, *statistics)
    return [result, *statistics[2:]]


def _layer_norm(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    attrs, (x, gamma, beta) = call.attrs, arguments
    if ir.dtype_of(x) not in ("float32", "float64"):
        return None  # TVM sums shorter floats in float32
    axes = tuple(int(axis) % len(x.shape) for axis in attrs.axes)
    norm = LayerNorm(axes, float(attrs.epsilon), bool(attrs.scale), bool(attrs.center))
    return builder.add(norm, x, *[gamma] * norm.scales, *[beta] * norm.shifts)


def _take(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    """Lowering clamps the index. TVM's formula for this mode would print a warning."""
    table, indices = arguments
    if call.attrs.mode != "fast" or not isinstance(indices, tirx.Var):
        return None
    start = int(call.attrs.axis or 0) % len(table.shape)
    end = start + len(indices.shape)

    def element(*at: ir.Expr) -> ir.Expr:
        return load(table, [*at[:start], load(indices, at[start:end]), *at[end:]])

    return builder.formula(compute("gather", numbered(static_shape(call.ty) or ()), element))


def _cumsum(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    shape, dtype = static_shape(call.ty), str(call.ty.dtype.dtype)
    if not shape:
        return None
    x = builder.cast(builder.reshape(arguments[0], shape), dtype)
    scan = Scan("sum", int(call.attrs.axis or 0), bool(call.attrs.exclusive))
    wide = builder.cast(x, "float32") if dtype in HALF_FLOATS else x
    return builder.cast(builder.add(scan, wide), dtype)


def _tensor_to_shape(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    data = builder.sizes_of(arguments[0])
    return None if data is None else tuple(data.tolist())


def _dynamic_slice(builder: GraphBuilder, call: Any, arguments: Sequence[Any]) -> Any:
    x, bounds = arguments[0], [builder.sizes_of(argument) for argument in arguments[1:]]
    known = [bound.tolist() for bound in bounds if bound is not None]
    if len(known) < len(bounds):
        return None
    kept = [Span.sliced(extent, *s) for extent, *s in zip(ir.shape_of(x), *known, strict=True)]

    def element(*at: ir.Expr) -> ir.Expr:
        return load(x, [i * taken.step + taken.start for i, taken in zip(at, kept, strict=True)])

    return builder.formula(compute("slice", numbered([taken.count for taken in kept]), element))


OPERATORS: dict[str, Callable[[GraphBuilder, Any, Sequence[Any]], Any]] = {
    "reshape": _reshape,
    "flatten": _reshape,
    "squeeze": _reshape,
    "expand_dims": _reshape,
    "nn.batch_flatten": _reshape,
    "permute_dims": _permute_dims,
    "dynamic_strided_slice": _dynamic_slice,
    "take": _take,
    "cumsum": _cumsum,
    "matmul": _matmul,
    "nn.conv1d": _convolution,
    "nn.conv2d": _convolution,
    "nn.conv1d_transpose": _convolution,
    "nn.conv2d_transpose": _convolution,
    "nn.batch_norm": _batch_norm,
    "nn.layer_norm": _layer_norm,
    "shape_of": lambda builder, call, arguments: ir.shape_of(arguments[0]),
    "shape_to_tensor": lambda builder, call, values: builder.sizes(values[0]),
    "tensor_to_shape": _tensor_to_shape,
}
