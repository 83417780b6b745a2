"""The windows of convolutions and pooling, from the attributes that those operators share."""

from collections.abc import Sequence
from dataclasses import replace

from search_spaces.ir import Buffer
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import require
from tuner.graph.shapes import Extent, Window


def channels_last(builder: GraphBuilder, x: Buffer) -> Buffer:
    return builder.transpose(x, [0, *range(2, len(x.shape)), 1])


def channels_first(builder: GraphBuilder, x: Buffer) -> Buffer:
    return builder.transpose(x, [0, -1, *range(1, len(x.shape) - 1)])


def reach(window: Window) -> int:
    return (window.taps - 1) * window.dilation + 1


def padded_by(window: Window, total: int, auto_pad: str) -> Window:
    """An odd amount of padding goes after the axis for SAME_UPPER, and otherwise before it."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def windows_of(
    image: Sequence[Extent],
    taps: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """One for each spatial axis. An empty attribute has its default."""
    count, modes = len(image), ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    require(auto_pad in modes, f"{auto_pad!r} is not a kind of padding")
    strides, dilations = strides or [1] * count, dilations or [1] * count
    pads = pads if pads and auto_pad in ("", "NOTSET") else [0] * 2 * count
    is_valid = len(taps) == len(strides) == len(dilations) == count == len(pads) / 2 > 0
    require(is_valid and min(*taps, *strides, *dilations) > 0, "its window does not suit its input")
    each = zip(taps, strides, dilations, pads, pads[count:], strict=False)
    windows = [Window(*fields) for fields in each]
    if not auto_pad.startswith("SAME"):
        return windows
    return [
        padded_by(w, max(reach(w) - 1 - (extent - 1) % w.stride, 0), auto_pad)
        for w, extent in zip(windows, image, strict=True)
    ]
