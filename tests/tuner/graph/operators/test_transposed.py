import numpy as np
import pytest

from tuner.graph.operators.products import ZeroPoints
from tuner.graph.operators.transposed import ConvTranspose
from tuner.graph.shapes import Window


def scattered(x, w, windows):
    """The definition: each pixel adds its products with each tap to the result."""
    groups = x.shape[-1] // w.shape[1]
    pairs = list(zip(x.shape[1:-1], windows, strict=True))
    sizes = [
        (n - 1) * v.stride + (v.taps - 1) * v.dilation + 1 - v.before - v.after for n, v in pairs
    ]
    result = np.zeros((len(x), *sizes, len(w)), x.dtype)
    for pixel in np.ndindex(x.shape[1:-1]):
        for tap in np.ndindex(w.shape[2:]):
            at = [v.at(i, t) - v.before for v, i, t in zip(windows, pixel, tap, strict=True)]
            if all(0 <= i < n for i, n in zip(at, sizes, strict=True)):
                values = x[:, *pixel].reshape(len(x), groups, -1)
                weights = w[:, :, *tap].reshape(groups, -1, w.shape[1])
                result[:, *at] += np.einsum("ngc,gkc->ngk", values, weights).reshape(len(x), -1)
    return result


@pytest.mark.parametrize(
    ("image", "filters", "groups", "windows", "zero_points"),
    [
        ((2, 3, 4, 6), 5, 1, (Window(4, 2, 1, 1, 1),) * 2, None),
        ((1, 3, 4, 6), 4, 2, (Window(3, 2, 1, 1, 0), Window(2, 2)), None),
        ((1, 5, 3), 1, 1, (Window(8, 4),), None),
        ((1, 5, 4), 4, 4, (Window(3, 4, 6, -1, -2),), None),
        ((1, 2, 3, 2, 2), 3, 1, (Window(2, 3), Window(3, 3, 2, 2), Window(2, 1)), None),
        ((1, 3, 3, 4), 2, 1, (Window(3, 2, 1, 0, 1),) * 2, ZeroPoints(-7, 3)),
        ((1, 3, 3, 4), 2, 1, (Window(2, 2),) * 2, ZeroPoints(5)),
    ],
)
def test_a_transposed_convolution_scatters_its_products(
    computed, image, filters, groups, windows, zero_points
):
    random, dtype = np.random.default_rng(0), "int8" if zero_points else "float32"
    x = random.integers(-128, 128, image).astype(dtype)
    w = random.integers(-128, 128, (filters, image[-1] // groups, *(v.taps for v in windows)))
    zeros = zero_points or ZeroPoints(0)
    wanted = scattered(x.astype(int) - zeros.input, w - zeros.weights, windows)
    found = computed(ConvTranspose(windows, zero_points), x, w.astype(dtype))
    np.testing.assert_array_equal(found, wanted)
