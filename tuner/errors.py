"""The faults that a user can mend. Each message is one line: the cause, then the fix."""

from tuner_errors import TunerError

__all__ = ["InputError", "ScheduleError", "TunerError"]


class InputError(TunerError):
    """The error for a workload, option or file that cannot be used. The exit status is 2."""


class ScheduleError(TunerError):
    """The error for a schedule that cannot be rebuilt or fails its check. The exit status is 1."""
