"""Short names for chains of layers, such as `conv2d 7x7/2 3->64 224x224 int8 +rescale+max_pool`."""

from collections.abc import Sequence

from search_spaces.accelerator.layers.layer import Layer


def label_of_layers(layers: Sequence[Layer], dtype: str) -> str:
    first, *others = layers
    words = ["rescale"] * (first.output is not None and first.kind in ("conv", "depthwise"))
    words += [_name(layer) for layer in others]
    return (
        f"{_name(first)} {_sizes(first)} {dtype} {''.join(f'+{word}' for word in words)}".rstrip()
    )


def _name(layer: Layer) -> str:
    if layer.kind == "conv":
        return "matmul" if _is_matrix(layer) else "conv2d"
    if layer.kind in ("sum", "terms"):
        return "add" if layer.inputs > 1 else "avg_pool" if _window(layer) != "1x1" else "rescale"
    return layer.kind


def _is_matrix(layer: Layer) -> bool:
    return layer.batch == layer.y.extent == 1 and _window(layer) == "1x1"


def _window(layer: Layer) -> str:
    y, x = layer.y, layer.x
    stride = f"/{x.stride}" * (x.stride > 1 and x.positions > 1)
    return f"{y.taps}x{x.taps}{stride}{f' d{x.dilation}' * (x.dilation > 1)}"


def _sizes(layer: Layer) -> str:
    image = "x".join(map(str, [layer.batch] * (layer.batch > 1) + [layer.y.extent, layer.x.extent]))
    name = _name(layer)
    if name == "matmul":
        return f"{layer.x.extent}x{layer.filters}x{layer.channels}"
    if name in ("add", "rescale"):
        return str(layer.batch * layer.y.extent * layer.x.extent * layer.channels)
    channels = f"{layer.channels}->{layer.filters}" if name == "conv2d" else layer.channels
    return f"{_window(layer)} {channels} {image}"
