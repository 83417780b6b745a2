"""The ways in which a search space says no."""


class SpaceError(Exception):
    """Base of the errors that this package raises on purpose."""


class NotApplicable(SpaceError):
    """The error of a space that cannot schedule a task. The message says why."""


class Rejected(SpaceError):
    """The error for a point that breaks a constraint, and is dropped before it is built."""


class PhaseError(SpaceError):
    """The error for a schedule step out of order, where TVM would silently discard work."""


class ReplayError(SpaceError):
    """The error for a stored schedule that cannot be applied to its task."""


class TargetError(SpaceError):
    """The error for a target's name or description that cannot be used."""


class Unsupported(Exception):
    """The error for a valid form that cannot be computed. Its words follow an operator name."""


def tvm_reason(error: BaseException) -> str:
    """An error's text without the dump of the whole function that TVM puts before it."""
    text = str(error).rpartition("Error message:")[2]
    return " ".join(text.split()) or type(error).__name__
