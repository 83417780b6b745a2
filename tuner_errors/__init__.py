"""The base class that the errors of `tuner` and `db` share. Its public name is `tuner.TunerError`.

It can live in neither package. `db` knows nothing of `tuner`, and `tuner.load` must work in a
program that has a `db.py` of its own.
"""


class TunerError(Exception):
    """The base of every error that the tuner raises on purpose."""
