import numpy as np
import pytest

from tuner.graph.operators.scan import Scan


@pytest.mark.parametrize(
    ("scan", "dtype"),
    [
        (Scan("sum", -1), "float32"),
        (Scan("sum", 0, exclusive=True), "int64"),
        (Scan("sum", 2, exclusive=True), "float32"),
        (Scan("product", 1, reverse=True), "float32"),
        (Scan("product", 1, exclusive=True, reverse=True), "int32"),
    ],
)
def test_a_scan_is_what_numpy_accumulates(computed, scan, dtype):
    x = np.random.default_rng(0).integers(1, 4, (3, 5, 1, 4)).astype(dtype)
    function = np.add if scan.reducer == "sum" else np.multiply
    lines = np.moveaxis(x, scan.axis, 0)[:: -1 if scan.reverse else 1]
    if scan.exclusive:
        lines = np.concatenate([np.full_like(lines[:1], function.identity), lines[:-1]])
    wanted = np.moveaxis(function.accumulate(lines)[:: -1 if scan.reverse else 1], 0, scan.axis)
    np.testing.assert_array_equal(computed(scan, x), wanted)
