"""A layer as plain numbers, which is what a chip with rows runs, and the ways to cut it up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
from pydantic import TypeAdapter

from search_spaces.accelerator.fields import ceil_div
from search_spaces.ir import PrimFunc

#: The attribute in which a function that is a chain of layers lists them.
LAYERS_ATTRIBUTE = "tuner.layers"
#: How a layer's result reaches the next: through main memory, on chip, or pooled by its store.
Link: TypeAlias = Literal["memory", "chip", "fused"]


@dataclass(frozen=True)
class Slide:
    """A window that takes `positions` places on an axis, and starts `before` its first pixel."""

    extent: int
    positions: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def span(self, positions: int) -> int:
        """The pixels that so many neighbouring windows cover."""
        return (positions - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        return max(self.span(self.positions), self.before + self.extent)

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.padded > self.extent


@dataclass(frozen=True)
class OutputStage:
    """The fixed settings of a store that requantizes. Its factors are arrays of the layer."""

    scaling: Literal["float", "integer"]
    zero_point: int
    low: int
    high: int
    round_twice: bool = False
    per_channel: bool = False


@dataclass(frozen=True)
class LoadScaling:
    """The settings of a load that scales one input of a sum: a float, or else the integers."""

    scale: float = 1.0
    zero_point: int = 0
    left_shift: int = 0
    multiplier: int = 0
    shift: int = 0
    round_twice: bool = False


@dataclass(frozen=True)
class Layer:
    """Sums over windows of an image whose channels come last, and how they are stored.

    | `kind`    | The sums                                                  | `weights`        |
    | conv      | products over all channels, in `passes` that add up       | (passes, K,C,R,S)|
    | depthwise | the same, for each channel alone                          | (passes, K,1,R,S)|
    | sum       | the windows of each input, times one number for the input | (inputs,)        |
    | terms     | the inputs, each scaled by its load as `terms` says       |                  |
    | max_pool  | none: it is the greatest element of each window           |                  |

    Padding holds `fill`. Without `output` the sums are the result. `arrays` has the position among
    the task's parameters of `x0`, `x1`, `weights`, `bias`, `scale`, `multipliers` and `shifts`.
    Without `x0`, the layer reads the one before it.
    """

    kind: Literal["conv", "depthwise", "sum", "terms", "max_pool"]
    batch: int
    y: Slide
    x: Slide
    channels: int
    filters: int
    passes: int = 1
    inputs: int = 1
    fill: float = 0
    has_bias: bool = False
    output: OutputStage | None = None
    terms: tuple[LoadScaling, ...] = ()
    pool: tuple[Slide, Slide] | None = None
    weights_by_image: bool = False
    arrays: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def result_shape(self) -> tuple[int, int, int, int]:
        y, x = self.pool or (self.y, self.x)
        return self.batch, y.positions, x.positions, self.filters

    @property
    def products(self) -> int:
        """The multiplications that the model asks for, however many the chip makes of them."""
        depth = {"conv": self.channels, "depthwise": 1}.get(self.kind, 0)
        sums = self.batch * self.y.positions * self.x.positions * self.filters
        return sums * depth * self.y.taps * self.x.taps

    @property
    def edges(self) -> tuple[int, int]:
        """How many windows reach over the left and the right end of a line."""
        x = self.x
        inside = (x.extent + x.before - x.span(1)) // x.stride + 1
        return ceil_div(max(x.before, 0), x.stride), max(x.positions - inside, 0)

    def packed(self) -> "Layer":
        """The layer with the pixels under one line of a window as the channels of one pixel."""
        inside = Slide(self.x.positions - sum(self.edges), self.x.positions, before=self.edges[0])
        return replace(self, x=inside, channels=self.channels * self.x.taps)

    def as_pooled_copy(self, dtype: str) -> "Layer":
        """A maximum as a copy that its store pools, with padding that never wins."""
        slides = self.y, self.x
        y, x = (Slide(s.extent, s.span(s.positions), before=s.before) for s in slides)
        rows, columns = (replace(s, extent=s.span(s.positions), before=0) for s in slides)
        return replace(self, kind="sum", y=y, x=x, fill=np.iinfo(dtype).min, pool=(rows, columns))


@dataclass(frozen=True)
class LayerTiling:
    """The blocks of a layer, their order, and the buffers that they get.

    A block has `lines` of `pixels` results, and so many tiles of columns and of the depth. An
    operand that is held stays on chip until all the blocks that need it have run. With `by_line`,
    no call of the instruction runs on from one line into the next.
    """

    lines: int = 1
    pixels: int = 1
    column_tiles: int = 1
    depth_tiles: int = 1
    columns_first: bool = False
    hold_a: bool = False
    hold_b: bool = False
    double_a: bool = False
    double_b: bool = False
    double_out: bool = False
    interleave: bool = False
    pack: bool = False
    by_line: bool = False


@dataclass(frozen=True)
class LayerRun:
    """One pass of the chip over a layer, which has the number `number` in its chain."""

    number: int
    layer: Layer
    reads_chip: bool
    writes_chip: bool


def runs_of(layers: Sequence[Layer], links: Sequence[Link], dtype: str) -> list[LayerRun]:
    """`links[i]` joins the layers i and i + 1. `dtype` is that of the chip's inputs."""
    runs, joints = [], ["memory", *links, "memory"]
    for number, layer in enumerate(layers):
        before, after = joints[number], joints[number + 1]
        if after == "fused":
            pooling = layers[number + 1]
            layer = replace(layer, pool=(pooling.y, pooling.x))
        elif layer.kind == "max_pool":
            layer = layer.as_pooled_copy(dtype)
        if before != "fused":
            runs.append(LayerRun(number, layer, before == "chip", after == "chip"))
    return runs


_CHAIN = TypeAdapter(list[Layer])


def with_layers(func: PrimFunc, layers: Sequence[Layer]) -> PrimFunc:
    return func.with_attr(LAYERS_ATTRIBUTE, _CHAIN.dump_json(list(layers)).decode())


def listed_layers(func: PrimFunc) -> list[Layer]:
    """The chain of layers that the function says it is, or none."""
    text = func.attrs.get(LAYERS_ATTRIBUTE) if func.attrs else None
    return _CHAIN.validate_json(str(text)) if text else []
