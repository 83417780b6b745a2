"""Prints the block that the chip runs as tables for `tuner_run_layer` in layer.c.jinja."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from search_spaces import ir
from search_spaces.accelerator.c_expressions import c_literal, c_type
from search_spaces.accelerator.c_writer import CWriter
from search_spaces.accelerator.layers.layer import Layer
from search_spaces.accelerator.layers.plan import AxisPlan, LayerPlan, resident_bytes
from search_spaces.accelerator.layers.rewrite import BoundRun, bound_runs
from search_spaces.accelerator.rows import RowChip

_UNIT_MULTIPLIER, _UNIT_SHIFT = 2**30, 30


def plans_of(chip: RowChip, block: Any) -> list[LayerPlan]:
    """Raises Rejected if a run of the block does not fit the chip."""
    runs, plans = bound_runs(block), []
    for position, bound in enumerate(runs):
        near = [each.run for each in runs[position : position + 2]]
        reserved = sum(resident_bytes(chip, run.layer) for run in near if run.reads_chip)
        plans.append(LayerPlan(chip, bound.run, bound.tiling, reserved))
        plans[-1].require_room()
    return plans


def write_layers(chip: RowChip, block: Any, out: CWriter) -> None:
    buffers = [region.source for region in (*block.reads, *block.writes)]
    plans = plans_of(chip, block)
    out.line("tuner_begin_kernel();")
    for position, bound in enumerate(bound_runs(block)):
        with out.block():
            _RunPrinter(plans, position, bound, buffers, out).write()


class _RunPrinter:
    """The printer of one run. Images that stay on chip take their memory's two ends in turn."""

    def __init__(
        self,
        plans: Sequence[LayerPlan],
        position: int,
        bound: BoundRun,
        buffers: Sequence[ir.Buffer],
        out: CWriter,
    ) -> None:
        self._plans, self._position, self._plan = plans, position, plans[position]
        self._bound, self._buffers, self._out = bound, buffers, out
        self._chip, self._layer = self._plan.chip, self._plan.layer

    def write(self) -> None:
        plan, layer, chip = self._plan, self._layer, self._chip
        tiles = layer.inputs if layer.kind == "sum" else plan.taps
        tiles *= plan.all_depth_tiles if plan.mixes else 1
        by_image = plan.all_column_tiles * tiles * chip.weight_rows * chip.lanes["weight"]
        inputs = [self._image(name, self._position) for name in ("x0", "x1")[: layer.inputs]]
        is_read = chip.reads_in_place(layer.channels)
        is_written = chip.writes_in_place(layer.filters, narrow=layer.output is not None)
        table = {
            "kind": f"TUNER_{layer.kind.upper()}",
            **{n: getattr(layer, n) for n in ("inputs", "batch", "passes")},
            # The host's copies have whole tiles where the DMA could not move part of one.
            "channels": layer.channels if is_read else plan.all_depth_tiles * plan.depth,
            "filters": layer.filters if is_written else plan.all_column_tiles * plan.columns,
            **{n: getattr(plan, n) for n in ("depth", "columns", "depth_tiles", "column_tiles")},
            "y": _axis(plan.y),
            "x": _axis(plan.x),
            "in": inputs,
            "edges": self._image("edges", 0) if "edges" in self._bound.images else None,
            "out": self._image("out", self._position + 1),
            "padding": self._padding(),
            "pads_with_zeros": layer.fill == 0,
            "bias": self._pointer("bias"),
            "weights": self._pointer("weights") or self._identity(),
            "weight_tiles": tiles,
            "weight_image": by_image * layer.weights_by_image,
            **dict(self._rings()),
            "columns_first": plan.tiling.columns_first,
            "is_flat": plan.is_flat,
            "interleaves": plan.interleaves,
            "narrow": layer.output is not None,
            "pools": layer.pool is not None,
            "scaling": self._scaling(layer),
            "terms": list(self._terms()) or None,
        }
        with self._out.block("const tuner_layer tuner_it =", ending=";"):
            for name, value in table.items():
                if value is not None:
                    self._out.line(f".{name} = {_initializer(value)},")
        self._out.line("tuner_run_layer(&tuner_it);")

    def _named(self, number: int) -> str:
        buffer = self._buffers[number]
        size = math.prod(ir.shape_of(buffer)) * ir.bytes_per_element(ir.dtype_of(buffer))
        self._out.line(f"SIM_ARRAY({self._out.expressions.of(buffer)}, {size});")
        return self._out.expressions.of(buffer)

    def _pointer(self, name: str) -> str | None:
        return self._named(self._bound.buffers[name]) if name in self._bound.buffers else None

    def _constant(self, dtype: str, values: Sequence[float], count: int | None = None) -> str:
        name = self._out.expressions.new_name("table")
        listed = ", ".join(c_literal(value, dtype) for value in values)
        self._out.line(f"static const {c_type(dtype)} {name}[{count or ''}] = {{{listed}}};")
        self._out.line(f"SIM_ARRAY({name}, sizeof {name});")
        return name

    def _resident(self, position: int) -> tuple[int, int]:
        """The start and the size of the input of the run at this position, if it is on chip."""
        if position == len(self._plans) or not self._plans[position].run.reads_chip:
            return 0, 0
        size, row = resident_bytes(self._chip, self._plans[position].layer), self._row
        top = self._chip.description.memory_of("input").size // row * row
        return (0 if position % 2 else top - size), size

    @property
    def _row(self) -> int:
        return self._chip.row_bytes["input"]

    def _image(self, name: str, reader: int) -> Mapping[str, Any]:
        if view := self._bound.images.get(name):
            steps = {key: value for key, value in asdict(view).items() if key != "buffer"}
            return {"data": self._named(view.buffer), **steps}
        layer, start = self._plans[reader].layer, self._resident(reader)[0]
        line = layer.x.padded * self._row
        if name == "out":
            start += layer.y.before * line + layer.x.before * self._row
        return {"offset": start, "line": line, "pixel": self._row, "tile": layer.y.padded * line}

    def _rings(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        description = self._chip.description
        ends = dict.fromkeys(description.memory, 0)
        lower = self._position if self._position % 2 else self._position + 1
        ends[description.memory_name("input")] = self._resident(lower)[1]
        for name, (role, ring) in zip(("a", "b", "sums"), self._plan.rings.items(), strict=True):
            yield name, {"start": ends[description.memory_name(role)], **asdict(ring)}
            ends[description.memory_name(role)] += ring.bytes * ring.slots

    def _padding(self) -> str | None:
        plan, layer = self._plan, self._layer
        if not (layer.y.is_padded or layer.x.is_padded):
            return None
        count = max(plan.all_depth_tiles, plan.x.pixels(plan.x.block)) * plan.depth
        values = [layer.fill] * (count if layer.fill else 1)
        return self._constant(self._chip.product.dtypes["a"], values, count)

    def _identity(self) -> str | None:
        """The tile of weights of a layer that only copies."""
        if self._layer.kind != "sum":
            return None
        chip = self._chip
        ones = {line * (chip.weight_pitch + 1) for line in range(self._plan.depth)}
        values = [int(i in ones) for i in range(chip.weight_rows * chip.lanes["weight"])]
        return self._constant(chip.product.dtypes["b"], values)

    def _scaling(self, layer: Layer) -> Mapping[str, Any] | None:
        if (stage := layer.output) is None:
            return None
        settings = {n: getattr(stage, n) for n in ("zero_point", "low", "high", "round_twice")}
        if stage.scaling == "float":
            scale = self._pointer("scale")
            return {"scale": f"{scale}[0]" if scale else 1, **settings}
        count = self._plan.all_column_tiles * self._plan.columns if stage.per_channel else 1
        for name, unit in (("multipliers", _UNIT_MULTIPLIER), ("shifts", _UNIT_SHIFT)):
            settings[name] = self._pointer(name) or self._constant("int32", [unit] * count)
        return {"is_table": stage.per_channel, **settings}

    def _terms(self) -> Iterator[Mapping[str, Any]]:
        for term in self._layer.terms:
            factor = self._constant("int32", [term.multiplier, term.shift])
            yield {
                "scale": c_literal(term.scale, "float32"),
                "multipliers": factor,
                "shifts": f"{factor} + 1",
                **{n: getattr(term, n) for n in ("zero_point", "left_shift", "round_twice")},
            }


def _axis(axis: AxisPlan) -> Mapping[str, int]:
    pool = axis.pool
    pooling = {"pool_size": pool.taps, "pool_stride": pool.stride, "pool_before": pool.before}
    blocks = {"results": pool.positions, "block": axis.block, "gather": axis.gather}
    return asdict(axis.slide) | pooling | blocks


def _initializer(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'.{name} = {_initializer(each)}' for name, each in value.items())}}}"
    if isinstance(value, list):
        return f"{{{', '.join(map(_initializer, value))}}}"
    return str(int(value) if isinstance(value, bool) else value)
