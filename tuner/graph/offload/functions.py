"""The function of a chain of layers: stages that compute what the chip will, and say so."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.accelerator import meaning
from search_spaces.accelerator.layers.layer import Layer, LoadScaling, with_layers
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import Stage
from tuner.graph import loop_nests
from tuner.graph.formulas import compute, literal, load, new_buffer, reduce, task_of
from tuner.graph.input_ranges import with_input_ranges
from tuner.graph.integer.scales import Array
from tuner.graph.shapes import Window

#: The root mean square of random bytes, and the one that results should have on such inputs.
_BYTE_SPREAD, _RESULT_SPREAD = 74, 40


def chain_function(
    layers: Sequence[Layer], constants: Sequence[Mapping[str, Array]], dtype: str
) -> PrimFunc:
    """Its parameters are the first layer's inputs, each layer's constants, and the result."""
    first, stages, placed = layers[0], [], []
    shape = first.batch, first.y.extent, first.x.extent, first.channels
    params = [new_buffer(f"x{number}", shape, dtype) for number in range(first.inputs)]
    sources = list(params)
    ranges: dict[int, Sequence[float]] = {}
    for number, (layer, arrays) in enumerate(zip(layers, constants, strict=True)):
        positions = {f"x{i}": i for i in range(layer.inputs * (number == 0))}
        suitable = _suitable_ranges(layer, arrays)
        for name, array in arrays.items():
            positions[name] = len(params)
            ranges |= {len(params): suitable[name]} if name in suitable else {}
            params.append(new_buffer(f"{name}{number}", array.shape, str(array.dtype)))
        stages += _stages_of(layer, sources, {name: params[positions[name]] for name in arrays})
        sources = [stages[-1].buffer]
        placed.append(replace(layer, arrays=positions))
    out = tirx.Var("out", stages[-1].buffer.ty)
    stages[-1] = replace(stages[-1], buffer=out)
    named = [replace(stage, name=f"{stage.name}_{i}") for i, stage in enumerate(stages)]
    func = with_layers(task_of([*params, out], named, ()).original, placed)
    return with_input_ranges(func, ranges)


def _stages_of(
    layer: Layer, sources: Sequence[Buffer], arrays: Mapping[str, Buffer]
) -> list[Stage]:
    dtype, extents = ir.dtype_of(sources[0]), dict(zip("nyxk", layer.result_shape, strict=True))
    rows, columns = (
        Window(s.taps, s.stride, s.dilation, s.before, s.padded - s.before - s.extent)
        for s in (layer.y, layer.x)
    )
    fill = literal(np.iinfo(dtype).min if layer.kind == "max_pool" else int(layer.fill), dtype)
    stages = loop_nests.pad(sources[0], "nyxc", {"y": rows, "x": columns}, fill)
    sources = [stages[0].buffer] if stages else sources
    over = {"p": layer.passes, "c": layer.channels if layer.kind == "conv" else 1}
    over |= {"r": rows.taps, "s": columns.taps}

    def term(n: Expr, y: Expr, x: Expr, k: Expr, p: Expr, c: Expr, r: Expr, s: Expr) -> Expr:
        at = [n, rows.at(y, r), columns.at(x, s), c if layer.kind == "conv" else k]
        pixels = [load(source, at) for source in sources]
        if layer.kind == "max_pool":
            return pixels[0]
        if layer.kind == "terms":
            return functools.reduce(operator.add, map(_loaded, pixels, layer.terms))
        places = [[i] for i in range(layer.inputs)] if layer.kind == "sum" else [[p, k, c, r, s]]
        weights = (load(arrays["weights"], place).astype("int32") for place in places)
        products = (a.astype("int32") * b for a, b in zip(pixels, weights, strict=True))
        return functools.reduce(operator.add, products)

    if layer.kind == "max_pool":
        return [*stages, reduce("max_pool", extents, over, term, "max")]
    if layer.kind in ("sum", "terms") and math.prod(over.values()) == 1:
        stages.append(compute("add", extents, lambda n, y, x, k: term(n, y, x, k, 0, 0, 0, 0)))
    else:
        stages.append(reduce(layer.kind, extents, over, term))
    sums = stages[-1].buffer

    def finished(*at: Expr) -> Expr:
        total, stage = load(sums, at), layer.output
        total = total + load(arrays["bias"], at[-1:]) if layer.has_bias else total
        if stage is None:
            return total
        if stage.scaling == "float":
            scaled = meaning.float_scaled(total, load(arrays["scale"], [0]))
        else:
            channel = at[-1:] if stage.per_channel else [0]
            multiplier, shift = (load(arrays[name], channel) for name in ("multipliers", "shifts"))
            twice = tirx.const(int(stage.round_twice))
            scaled = meaning.integer_scaled(total, multiplier, shift, twice)
        bounds = (tirx.const(each, "int32") for each in (stage.zero_point, stage.low, stage.high))
        return meaning.stored(scaled, next(bounds), next(bounds), next(bounds), dtype)

    is_finished = layer.output is None and not layer.has_bias
    return stages if is_finished else [*stages, compute("rescale", extents, finished)]


def _loaded(x: Expr, term: LoadScaling) -> Expr:
    if not term.shift:
        return meaning.float_loaded(x, literal(term.scale, "float32"))
    numbers = term.zero_point, term.left_shift, term.multiplier, term.shift, int(term.round_twice)
    return meaning.integer_loaded(x, *(tirx.const(each, "int32") for each in numbers))


def _suitable_ranges(layer: Layer, arrays: Mapping[str, Array]) -> dict[str, Sequence[float]]:
    """Biases and factors with which random bytes give results that are seldom clamped."""
    if layer.kind == "terms":
        return {name: (each.min().item(), each.max().item()) for name, each in arrays.items()}
    terms = layer.y.taps * layer.x.taps * layer.passes * layer.inputs
    spread = round(
        _BYTE_SPREAD**2 * math.sqrt(terms * (layer.channels if layer.kind == "conv" else 1))
    )
    factor = _RESULT_SPREAD / spread
    shift = 31 - math.ceil(math.log2(factor))
    return {
        "bias": (-spread, spread),
        "scale": (factor / 2, factor),
        "multipliers": (2**30, 2**31 - 1),
        "shifts": (shift, shift + 1),
    }
