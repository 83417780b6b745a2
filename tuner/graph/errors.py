"""What an operator raises when it cannot be added to a graph. The reader says which one it was."""

from search_spaces.errors import Unsupported

__all__ = ["Malformed", "Unsupported", "require"]


class Malformed(Exception):
    """The error for an operator whose operands or attributes do not fit together."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Malformed(fault)
