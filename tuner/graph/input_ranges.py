"""The values that suit a function's inputs, where the pass that made it knows them."""

import json
from collections.abc import Mapping, Sequence

from search_spaces.ir import PrimFunc

_ATTRIBUTE = "tuner.input_ranges"


def with_input_ranges(func: PrimFunc, ranges: Mapping[int, Sequence[float]]) -> PrimFunc:
    """`ranges` has the least and the greatest value by position. Any value suits the others."""
    return func.with_attr(_ATTRIBUTE, json.dumps(ranges))


def input_ranges(func: PrimFunc) -> dict[int, Sequence[float]] | None:
    text = func.attrs.get(_ATTRIBUTE) if func.attrs else None
    return {int(i): ends for i, ends in json.loads(str(text)).items()} if text else None
