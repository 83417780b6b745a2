"""Unpacks an earlier commit of this repository, so that it can run beside the working tree."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_REPOSITORY = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Revision:
    """A commit, and the folder that holds its source."""

    commit: str
    folder: Path


def unpack(name: str, cache: Path) -> Revision:
    """`name` is anything that git takes for a commit. Its source is kept in `cache`."""
    git = ["git", "-C", str(_REPOSITORY)]
    lookup = [*git, "rev-parse", "--verify", "--short=12", "--end-of-options", f"{name}^{{commit}}"]
    found = subprocess.run(lookup, capture_output=True, text=True)
    if found.returncode:
        sys.exit(f"git knows no commit {name!r} in {_REPOSITORY}; fetch it, or name another")
    commit = found.stdout.strip()
    folder = cache.resolve() / f"source-{commit}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run([*git, "archive", commit], stdout=subprocess.PIPE, check=True)
        # The folder gets its name last, so that an interrupted run leaves no half of a source.
        draft = Path(tempfile.mkdtemp(dir=cache))
        subprocess.run(["tar", "-x", "-C", str(draft)], input=archive.stdout, check=True)
        draft.rename(folder)
    return Revision(commit, folder)
