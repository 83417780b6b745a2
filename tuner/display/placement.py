"""Says where a winner runs, for tables of a model's tasks."""

from db.records import BASELINE_SPACE
from search_spaces.accelerator.host import HostSpace
from search_spaces.accelerator.layers.space import LayerSpace
from search_spaces.accelerator.tiled import ElementwiseSpace, TiledContractionSpace

_PLACES = {
    LayerSpace.name: "accelerator",
    TiledContractionSpace.name: "accelerator",
    ElementwiseSpace.name: "accelerator",
    HostSpace.name: "host",
    BASELINE_SPACE: "host",
}


def runs_on(space: str | None) -> str:
    """For a space of an accelerator target. Of a user's own space, it is not known."""
    return _PLACES.get(space or "", "")
