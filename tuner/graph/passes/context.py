"""What every pass is given beside the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from search_spaces.target import Target


@dataclass(frozen=True)
class GraphChoices:
    """The choices that span a model's layers. Each may change which tasks the model has.

    With `widen_weights`, a dequantized constant is folded to floats, which is what the results
    stored for such models were tuned with. Without, the weights stay narrow in the library.
    """

    widen_weights: bool = True


@dataclass(frozen=True)
class PassContext:
    """The target, the choices and sizes for ranges that are to be fixed.

    Without a target, none is assumed.
    """

    target: Target | None = None
    choices: GraphChoices = field(default_factory=GraphChoices)
    sizes: Mapping[str, int] = field(default_factory=dict)
