"""The space of a chip whose memories have rows. It runs a task as a chain of layers.

for blocks of pixels and of columns:          in either order
  load the bias into the sums
  for blocks of the depth:
    load the input, load the weights          unless they are held from an earlier block
    for columns, depth, taps, pixels: multiply
  store the sums: as they are, or requantized and pooled, or into the next layer's input
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any, cast

from search_spaces.accelerator.fields import round_up
from search_spaces.accelerator.layers.cost import estimated_cycles
from search_spaces.accelerator.layers.guesses import best_tilings, effective, tiling_choices
from search_spaces.accelerator.layers.layer import (
    Layer,
    LayerRun,
    LayerTiling,
    Link,
    listed_layers,
    runs_of,
)
from search_spaces.accelerator.layers.plan import LayerPlan, resident_bytes, tile_widths
from search_spaces.accelerator.layers.recognition import RecognisedLayer
from search_spaces.accelerator.layers.rewrite import WeightForm
from search_spaces.accelerator.layers.support import links_between, why_not_run
from search_spaces.accelerator.rows import RowChip
from search_spaces.errors import NotApplicable, Rejected
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace, Value
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import Variant

_GUESSES = 6


class LayerSpace(SearchSpace):
    """The space for the layers of a quantized model, and for any matmul or convolution."""

    name = "accelerator_layers"

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        if (description := target.accelerator) is None or not description.has_rows:
            raise NotApplicable("the target is no accelerator of format 2")
        chip = self.chip = RowChip(description)
        self.layers, lie_in_place = listed_layers(task.func), (True, True)
        if not self.layers:
            found = RecognisedLayer(task, takes_bias="output" in chip.loads)
            found.require_dtypes(chip.product.dtypes)
            self.layers, lie_in_place = [found.layer], (found.reads_in_place, found.writes_in_place)
        for layer in self.layers:
            if reason := why_not_run(chip, layer):
                raise NotApplicable(reason)
        self._blocks = self._channel_blocks(*lie_in_place)
        self._links = [links_between(chip, *pair) for pair in itertools.pairwise(self.layers)]
        separate = self._runs(["memory"] * len(self._links))
        self._choices = [
            tiling_choices(chip, run.layer, may_pack=self._may_pack(run)) for run in separate
        ]
        for number in (n for n, links in enumerate(self._links) if "fused" in links):
            # A layer whose store pools has blocks of the pooled pixels.
            pooled = self._choices[number + 1]
            self._choices[number] = {
                name: sorted({*values, *pooled[name]}) if name in ("lines", "pixels") else values
                for name, values in self._choices[number].items()
            }
        self.parameters = {
            self._key(number, name): values
            for number, choices in enumerate(self._choices)
            for name, values in choices.items()
            if len(values) > 1
        }
        self.parameters |= {self._key(n, "link"): links for n, links in enumerate(self._links)}
        self._best = functools.cache(self._best_tilings)
        try:
            self.check({name: values[0] for name, values in self.parameters.items()})
        except Rejected as reason:
            raise NotApplicable(f"even for its smallest block, {reason}") from None

    def variant(self, params: Params) -> Variant:
        args = {
            "weights": asdict(WeightForm.of(self.chip)),
            "links": self._links_of(params),
            "tilings": [asdict(plan.tiling) for plan in self.plans(params)],
            "channel_blocks": list(self._blocks),
        }
        return Variant("accelerator_layers", args=args)

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        """The variant says all: the chip's loops are C, and the host's stay as they are."""

    def check(self, params: Params) -> None:
        for plan in self.plans(params):
            plan.require_room()

    def estimate(self, params: Params) -> float:
        return sum(map(estimated_cycles, self.plans(params)))

    def normalize(self, params: Params) -> Params:
        return self._point(self._links_of(params), [effective(p) for p in self.plans(params)])

    def first_guesses(self) -> Iterator[Params]:
        """For each way to link the layers, the tilings that the estimate likes best."""
        options = []
        for links in itertools.product(*self._links):
            runs = self._runs(links)
            ranked = [self._best(run, self._reserved(runs, i)) for i, run in enumerate(runs)]
            for rank in range(_GUESSES if all(ranked) else 0):
                chosen = [each[min(rank, len(each) - 1)] for each in ranked]
                point = self._point(links, [tiling for _, tiling in chosen])
                options.append((sum(cost for cost, _ in chosen), point))
        options.sort(key=lambda each: each[0])
        yield from self.legal_points(point for _, point in options[: 4 * _GUESSES])[:_GUESSES]

    def remarks(self) -> Iterator[str]:
        product = self.chip.product
        shape = "x".join(map(str, product.shape))
        for layer, links in itertools.zip_longest(self.layers, self._links, fillvalue=()):
            yield f"{_described(cast(Layer, layer), f'{product.function} ({shape})')}"
            if "chip" in links:
                yield "its result can stay on the chip for the next layer"
            if "fused" in links:
                yield "its store can do the pooling that follows"
        for block, label in zip(self._blocks, ("input", "result"), strict=True):
            if block:
                yield f"the {label} does not lie as the DMA needs it, so the host copies it"

    def plans(self, params: Params) -> list[LayerPlan]:
        runs, plans = self._runs(self._links_of(params)), []
        for position, run in enumerate(runs):
            given: dict[str, Any] = {
                each.name: params.get(self._key(run.number, each.name), each.default)
                for each in fields(LayerTiling)
            }
            given["pack"] &= not run.reads_chip
            reserved = self._reserved(runs, position)
            plans.append(LayerPlan(self.chip, run, LayerTiling(**given), reserved))
        return plans

    def _key(self, number: int, name: str) -> str:
        return name if len(self.layers) == 1 else f"layer{number}_{name}"

    def _links_of(self, params: Params) -> list[Link]:
        return [cast(Link, params[self._key(n, "link")]) for n in range(len(self._links))]

    def _runs(self, links: Sequence[Link]) -> list[LayerRun]:
        return runs_of(self.layers, links, self.chip.product.dtypes["a"])

    def _reserved(self, runs: Sequence[LayerRun], position: int) -> int:
        near = runs[position : position + 2]
        return sum(resident_bytes(self.chip, run.layer) for run in near if run.reads_chip)

    def _point(self, links: Sequence[Link], tilings: Sequence[LayerTiling]) -> Params:
        point: dict[str, Value] = {name: values[0] for name, values in self.parameters.items()}
        point |= {self._key(number, "link"): link for number, link in enumerate(links)}
        for run, tiling in zip(self._runs(links), tilings, strict=True):
            values = {self._key(run.number, name): each for name, each in asdict(tiling).items()}
            point |= {name: value for name, value in values.items() if name in point}
        return point

    def _best_tilings(self, run: LayerRun, reserved: int) -> list[tuple[float, LayerTiling]]:
        choices = {**self._choices[run.number], **({"pack": [False]} if run.reads_chip else {})}
        _, height, width, _ = run.layer.result_shape
        for name, most in (("lines", height), ("pixels", width)):
            choices[name] = [size for size in choices[name] if size <= most]
        return best_tilings(self.chip, run, reserved, choices)

    def _may_pack(self, run: LayerRun) -> bool:
        layer, chip = run.layer, self.chip
        is_narrow = layer.kind == "conv" and layer.channels < chip.depth and chip.window == (1, 1)
        is_run = layer.x.taps > 1 and layer.x.dilation == 1 and sum(layer.edges) < layer.x.positions
        return is_narrow and is_run and chip.reads_in_place(layer.channels)

    def _channel_blocks(self, input_lies: bool, result_lies: bool) -> tuple[int, int]:
        """How many channels lie together in the host's copy of each end, or 0 without a copy."""
        chip, first, last = self.chip, self.layers[0], self.layers[-1]
        depth, columns = tile_widths(chip, first)[0], tile_widths(chip, last)[1]
        store = chip.narrow_store if last.output else chip.raw_store
        assert store is not None
        is_narrow = last.output is not None
        ends = (
            (first.channels, depth, input_lies, chip.reads_in_place(first.channels)),
            (
                last.filters,
                columns,
                result_lies,
                chip.writes_in_place(last.filters, narrow=is_narrow),
            ),
        )
        blocks = []
        for (channels, tile, lies, is_whole), call in zip(
            ends, (chip.loads["input"], store), strict=True
        ):
            # Only a DMA that cuts tiles gains from having all of a pixel's channels together.
            together = channels if is_whole else round_up(channels, tile)
            copied = together if call.cuts_tiles or channels <= tile else tile
            blocks.append(0 if lies and is_whole else copied)
        return blocks[0], blocks[1]


def _described(layer: Layer, instruction: str) -> str:
    how = {
        "conv": f"a product on {instruction}",
        "depthwise": f"a depthwise layer, as diagonal weights on {instruction}",
        "sum": f"a sum, as diagonal weights on {instruction}",
        "terms": "a sum, by loads into the accumulator",
        "max_pool": "a maximum, by a store that pools",
    }[layer.kind]
    if layer.passes > 1:
        how += f", in {layer.passes} passes, since its weights are wider than a byte"
    parts = ["the bias"] * layer.has_bias + ["the requantization"] * bool(layer.output)
    return f"{how}{', with ' + ' and '.join(parts) if parts and layer.kind != 'max_pool' else ''}"
