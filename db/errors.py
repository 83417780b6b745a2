"""The one error that this package raises for faults that a user can mend."""

from tuner_errors import TunerError


class DatabaseError(TunerError):
    """The error for a database that cannot be used as asked.

    Its message is one line: the cause, then the fix. The command exits with status 2.
    """
