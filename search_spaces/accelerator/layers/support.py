"""Which layers a chip can run, and in which ways two of them can be linked."""

import numpy as np

from search_spaces.accelerator.layers.layer import Layer, Link
from search_spaces.accelerator.layers.plan import resident_bytes, tile_widths
from search_spaces.accelerator.rows import RowChip


def why_not_run(chip: RowChip, layer: Layer) -> str | None:
    product, store = chip.product, chip.narrow_store
    if layer.kind != "conv" and chip.channel_width is None:
        return f"{product.function} cannot keep channels apart: that needs a square or partial gemm"
    slides = zip((layer.y, layer.x), chip.window, strict=True)
    if any(size > 1 and (slide.taps % size or slide.dilation > 1) for slide, size in slides):
        return (
            f"its window is not made of the {chip.window[0]}x{chip.window[1]} of {product.function}"
        )
    if layer.output is None and chip.raw_store is None:
        return "no store gives the sums as they are"
    if layer.output is not None and (store is None or store.scaling != layer.output.scaling):
        return f"no store requantizes with {layer.output.scaling}s"
    if layer.has_bias and "output" not in chip.loads:
        return "no load can put a bias into the sums"
    if layer.kind == "terms" and not (chip.term_load and chip.chooses_to_add(chip.term_load)):
        return "no load can scale an input and add it to the sums"
    if layer.kind == "max_pool":
        y, x = layer.y, layer.x
        if (y.taps, y.stride, y.dilation, x.dilation) != (x.taps, x.stride, 1, 1):
            return "stores pool only square windows without dilation"
        return chip.why_not_pool(x.taps, x.stride, x.positions)
    return None


def links_between(chip: RowChip, first: Layer, second: Layer) -> list[Link]:
    """The ways in which `second` can get the result of `first`, which nothing else reads."""
    links: list[Link] = ["memory"]
    if first.output is None or first.kind == "max_pool":
        return links
    if chip.move and first.batch == 1 and second.inputs == 1 and second.kind != "terms":
        reader = second
        if second.kind == "max_pool":
            reader = second.as_pooled_copy(chip.product.dtypes["a"])
        is_alike = tile_widths(chip, first)[1] == tile_widths(chip, second)[0]
        if is_alike and resident_bytes(chip, reader) < chip.description.memory_of("input").size:
            links.append("chip")
    if second.kind == "max_pool":
        fill = chip.dma.pool_fill
        fill = np.iinfo(chip.product.dtypes["a"]).min if fill is None else fill
        is_padded = second.y.is_padded or second.x.is_padded
        starts_inside = max(second.y.before, second.x.before) < second.x.taps
        if starts_inside and (not is_padded or fill <= first.output.low):
            links.append("fused")
    return links
