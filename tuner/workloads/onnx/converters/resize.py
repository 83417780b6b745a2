"""Resize and Upsample, one axis at a time.

Where each result comes from is worked out here, in float32 as onnxruntime does it, so a kernel
only looks indices and weights up, and no rounding of its own can move a tie.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import INDEX, index, load
from tuner.graph.integer.scales import Array
from tuner.graph.loop_nests import widened
from tuner.graph.memory import require_bytes
from tuner.graph.shapes import axes_within, sum_dtype
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter

# The terms of a longer filter are a sum over an axis, and those of a shorter one are written out.
MOST_WRITTEN_TAPS = 4
#: The operator of a node that interpolates bytes, into int32 sums in which 1 is the unit.
FIXED_POINT, FIXED_POINT_UNIT = "FixedPointResize", 2**20
_HALF = np.float32(0.5)
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _ResizedAxis:
    """An axis that goes from `old` to `new` elements. `region` is the part that a crop keeps."""

    axis: int
    old: int
    new: int
    scale: np.float32
    region: tuple[float, float] = (0.0, 1.0)

    def coordinates(self, mode: str) -> Array:
        """Where each result lies in the input."""
        at, last = np.arange(self.new, dtype="float32"), np.float32(self.old - 1)
        steps, centres = np.float32(max(self.new - 1, 1)), (at + _HALF) / self.scale - _HALF
        match mode:
            case "half_pixel":
                return centres
            case "pytorch_half_pixel":
                return centres if self.new > 1 else at
            case "half_pixel_symmetric":
                shortfall = 1 - np.float32(self.new) / (self.scale * np.float32(self.old))
                return np.float32(self.old / 2) * shortfall + (at + _HALF) / self.scale - _HALF
            case "tf_half_pixel_for_nn":
                return (at + _HALF) / self.scale
            case "asymmetric":
                return at / self.scale
            case "align_corners":
                return at * last / steps
            case "tf_crop_and_resize":
                start, end = map(np.float32, self.region)
                if self.new == 1:
                    return at + _HALF * (start + end) * last
                return start * last + at * (end - start) * last / steps
        raise Unsupported(f"with the coordinates {mode}")


@converter("Resize")
def _resize(
    node: OnnxNode,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Buffer:
    if node.opset < 11:
        return _upsample(node, mode=mode)
    builder, transform = node.builder, coordinate_transformation_mode
    resized = _axes_of(node, axes, keep_aspect_ratio_policy, transform)
    places = {each: each.coordinates(transform) for each in resized}
    if mode == "nearest":
        require(nearest_mode in _ROUNDINGS, f"{nearest_mode!r} is not a way to round")
        tables = {
            each: _ROUNDINGS[nearest_mode](at.astype("float64")) for each, at in places.items()
        }
        x = _nearest(builder, node.tensor(), tables)
    else:
        is_plain = mode == "linear" and not antialias
        if "float" not in node.dtype() and node.op_type != FIXED_POINT and not is_plain:
            raise Unsupported(f"that filters {node.dtype()} otherwise than linearly")
        taps = {
            each: _filter(each, at, mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
            for each, at in places.items()
        }
        x = _filtered(node, taps)
    for each, at in places.items():
        is_inside = (at >= 0) & (at <= each.old - 1)
        if transform == "tf_crop_and_resize" and not is_inside.all():
            mask = is_inside.reshape(-1, *[1] * (len(x.shape) - 1 - each.axis))
            x = node.apply("Where", mask, x, np.asarray(extrapolation_value).astype(node.dtype()))
    return x


@converter("Upsample")
def _upsample(node: OnnxNode, *, mode: str = "nearest", scales: Sequence[float] = ()) -> Buffer:
    given = np.asarray(scales, "float32") if scales else node.array(1, "scales")
    resized = [each for each in _scaled(node, range(len(node.shape())), given) if each.scale != 1]
    places = {each: each.coordinates("asymmetric") for each in resized}
    if mode == "nearest":
        tables = {
            each: (np.ceil if each.scale < 1 else np.floor)(at) for each, at in places.items()
        }
        return _nearest(node.builder, node.tensor(), tables)
    mode = mode.removeprefix("bi")
    return _filtered(node, {each: _filter(each, at, mode) for each, at in places.items()})


def _scaled(node: OnnxNode, axes: Sequence[int], scales: Array) -> list[_ResizedAxis]:
    is_valid = scales.shape == (len(axes),) and (np.isfinite(scales) & (scales > 0)).all()
    require(is_valid, f"its scales {scales.tolist()} do not suit {len(axes)} axes")
    resized = []
    for axis, scale in zip(axes, scales.astype("float32"), strict=True):
        old = node.shape()[axis]
        new = old if scale == 1 else int(scale * np.float32(old))
        resized.append(_ResizedAxis(axis, old, new, scale))
    _check_size(node, resized)
    return resized


def _check_size(node: OnnxNode, resized: Sequence[_ResizedAxis]) -> None:
    longest = max((int(each.new) for each in resized if each.new != each.old), default=0)
    require_bytes(f"a {node.op_type}", 256 * longest, "for its tables")


def _axes_of(
    node: OnnxNode, axes: Sequence[int], policy: str, transform: str
) -> list[_ResizedAxis]:
    """Those that change."""
    shape = node.shape()
    axes = axes_within(axes or range(len(shape)), len(shape))
    if node.has(3) and node.shape(3) != (0,):
        sizes, olds = node.integers(3), [shape[axis] for axis in axes]
        is_valid = len(sizes) == len(axes) and all(size >= 0 for size in sizes)
        require(is_valid, f"its sizes {sizes} do not suit {len(axes)} axes")
        pairs = list(zip(sizes, olds, strict=True))
        scales = [
            np.float32(1) if n == old else np.float32(n) / np.float32(old) for n, old in pairs
        ]
        if policy != "stretch":
            require(policy in ("not_larger", "not_smaller"), f"{policy!r} is not a policy")
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
            sizes = [math.floor(scales[0] * np.float32(old) + 0.5) for old in olds]
        resized = [_ResizedAxis(*fields) for fields in zip(axes, olds, sizes, scales, strict=True)]
        _check_size(node, resized)
    else:
        resized = _scaled(node, axes, node.array(2, "scales"))
    is_uneven = any(
        each.scale != 1 and not math.isclose(each.scale * each.old, each.new, rel_tol=1e-6)
        for each in resized
    )
    if is_uneven and transform in ("align_corners", "tf_crop_and_resize"):
        # ONNX's reference divides by the fractional size, and onnxruntime by the whole one.
        raise Unsupported(f"with {transform} and a scale that gives no whole size")
    if transform == "tf_crop_and_resize":
        starts, ends = node.array(1, "a region").reshape(2, len(axes)).tolist()
        regions = zip(resized, starts, ends, strict=True)
        resized = [replace(each, region=(start, end)) for each, start, end in regions]
    return [each for each in resized if each.scale != 1 or each.region != (0, 1)]


def _nearest(builder: GraphBuilder, x: Buffer, tables: dict[_ResizedAxis, Array]) -> Buffer:
    shape = list(builder.shape(x))
    for each in tables:
        shape[each.axis] = each.new

    def element(*indices: Expr) -> Expr:
        at = list(indices)
        for each, table in tables.items():
            sources, times = np.clip(table, 0, each.old - 1).astype(INDEX), each.new // each.old
            if times and np.array_equal(sources, np.arange(each.new) // times):
                whole = tirx.Div(at[each.axis], index(times))
                at[each.axis] = tirx.Max(tirx.Min(whole, index(each.old - 1)), index(0))
            else:
                at[each.axis] = load(builder.constant(sources), [at[each.axis]])
        return load(x, at)

    return builder.compute("resize", shape, element) if tables else x


def _filter(
    axis: _ResizedAxis,
    at: Array,
    mode: str,
    cubic: float = 0.0,
    antialias: bool = False,
    excludes_outside: bool = False,
) -> tuple[Array, Array]:
    """The indices and the weights of each result, with a row for each tap."""
    if mode not in ("linear", "cubic"):
        raise Unsupported(f"in the mode {mode}")
    squeeze = min(float(axis.scale), 1) if antialias and axis.new else 1
    support = math.ceil((1 if mode == "linear" else 2) / squeeze)
    sources = np.floor(at).astype(INDEX) + np.arange(1 - support, support + 1)[:, None]
    d = np.abs(sources - at.astype("float64")) * squeeze
    weights = np.maximum(1 - d, 0)
    if mode == "cubic":
        near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
        weights = np.select([d <= 1, d < 2], [near, far])
    inside = np.clip(sources, 0, axis.old - 1)
    weights *= (inside == sources) | (not excludes_outside)
    total = weights.sum(axis=0)
    return inside, weights / np.where(total == 0, 1, total)


def _filtered(node: OnnxNode, taps: dict[_ResizedAxis, tuple[Array, Array]]) -> Buffer:
    """The axes that shrink go first, which leaves the least work for the others.

    Integers are interpolated in float32 and then cut towards zero, as onnxruntime does it.
    """
    if node.op_type == FIXED_POINT:
        return _in_fixed_point(node, taps)
    if node.dtype() in ("bool", "int64", "uint64"):
        raise Unsupported(f"that interpolates {node.dtype()}")
    if not taps:
        return node.tensor()
    x = node.wide() if "float" in node.dtype() else node.builder.cast(node.tensor(), "float32")
    for each in sorted(taps, key=lambda each: (each.scale, -each.axis)):
        x = _along(node.builder, x, each.axis, *taps[each])
    return node.narrow(x)


def _in_fixed_point(node: OnnxNode, taps: dict[_ResizedAxis, tuple[Array, Array]]) -> Buffer:
    if len(taps) not in (1, 2):
        raise Unsupported(f"along {len(taps)} axes")
    x, unit = node.tensor(), FIXED_POINT_UNIT if len(taps) == 1 else math.isqrt(FIXED_POINT_UNIT)
    for each in sorted(taps, key=lambda each: (each.scale, -each.axis)):
        sources, weights = taps[each]
        # Rounding the running totals makes the weights of each result add up to the unit.
        totals = np.rint(np.cumsum(weights, axis=0) * unit)
        x = _along(node.builder, x, each.axis, sources, np.diff(totals, axis=0, prepend=0))
    return x


def _along(builder: GraphBuilder, x: Buffer, axis: int, sources: Array, weights: Array) -> Buffer:
    (count, size), shape = sources.shape, list(builder.shape(x))
    shape[axis] = size
    table, factors = (
        builder.constant(sources),
        builder.constant(weights.astype(sum_dtype(ir.dtype_of(x)))),
    )

    def term(*indices: Expr | int) -> Expr:
        *at, tap = indices
        source = load(table, [tap, at[axis]])
        return widened(load(x, [*at[:axis], source, *at[axis + 1 :]])) * load(
            factors, [tap, at[axis]]
        )

    def element(*at: Expr) -> Expr:
        return functools.reduce(tirx.Add, (term(*at, tap) for tap in range(count)))

    if count > MOST_WRITTEN_TAPS:
        return builder.reduce("resize", shape, [count], term)
    return builder.compute("resize", shape, element)
