"""How the search spaces fold cheap stages into their readers."""

from collections.abc import Sequence

from search_spaces.phases import ScheduleBuilder
from search_spaces.stages import Stage
from search_spaces.variants.v1.inlining import FrozenFlow, cast_depth, is_padding

__all__ = ["StageFlow", "cast_depth", "inline_stages", "is_padding"]


class StageFlow(FrozenFlow):
    """A function's stages as the search spaces see them, with the rule for inlining them.

    The rule is inherited from the frozen variants. To change it, override `worth_inlining` here:
    a trace records what was inlined, and no variant uses this class.
    """


def inline_stages(builder: ScheduleBuilder, stages: Sequence[Stage]) -> None:
    for stage in stages:
        builder.compute_inline(builder.block_of(stage))
