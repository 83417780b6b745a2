"""Paths as users type them."""

import os
from pathlib import Path


def expand_home(text: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, it takes a name such as `~old.so` as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
