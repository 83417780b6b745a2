"""What an operator raises when it cannot be added to a graph. The reader says which one it was."""


class Malformed(Exception):
    """The error for an operator whose operands or attributes do not fit together."""


class Unsupported(Exception):
    """The error for a valid form that cannot be computed. Its words follow an operator name."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Malformed(fault)
