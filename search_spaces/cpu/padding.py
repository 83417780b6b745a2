"""How much of a contraction's work is left when its padding is inlined.

A product with a padded zero is then known to be zero at compile time, and is left out.
"""

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.analysis import Operand
from search_spaces.inlining import is_padding
from search_spaces.linear import Linear
from search_spaces.stages import Stage


def unpadded_share(anchor: Stage, operand: Operand) -> float:
    """The share of the anchor's products in which the operand is not a padded zero."""
    padding = operand.producer
    if padding is None or not is_padding(padding) or not any(map(_is_zero, padding.value.args[1:])):
        return 1.0
    (load,) = padding.loads
    at = dict(zip((axis.var for axis in padding.spatial_axes), operand.load.indices, strict=True))
    share = 1.0
    for index, extent in zip(load.indices, ir.shape_of(load.source), strict=True):
        share *= _share_in_range(anchor, Linear.of(ir.substitute(index, at)), extent)
    return share


def _share_in_range(anchor: Stage, index: Linear, extent: int) -> float:
    axes = [axis for axis in anchor.axes if index.coefficient(axis.var)]
    if len(axes) != len(index.terms):
        return 1.0
    values = np.array(index.constant)
    for axis in axes:
        values = np.add.outer(values, index.coefficient(axis.var) * np.arange(axis.extent))
    # Some work is always left, even if a stride steps over the whole image.
    return max(int(np.count_nonzero((values >= 0) & (values < extent))), 1) / values.size


def _is_zero(value: ir.Expr) -> bool:
    return isinstance(value, tirx.IntImm | tirx.FloatImm) and value.value == 0
