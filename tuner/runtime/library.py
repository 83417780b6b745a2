"""`tuner.load`."""

import os
from pathlib import Path
from typing import IO

from tuner.errors import InputError
from tuner.runtime.binding import Library, library_of
from tuner.runtime.manifest import Manifest, manifest_of_file, why_not_runnable
from tuner.system.loader import LoadError, SharedObject


def load(path: str | os.PathLike[str]) -> Library:
    """Loads a library that `tuner export` wrote, if this machine can run it.

    A library is native code: load only files that you trust.
    """
    path = Path(path)
    try:
        with path.open("rb") as file:
            manifest = manifest_of_file(file, path)
            if reason := why_not_runnable(manifest.architecture, manifest.cpu_flags):
                fix = "tune and export it for this CPU"
                raise InputError(f"{path} was built for {manifest.target}, and {reason}; {fix}")
            return _load_file(file, manifest)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except LoadError as reason:
        raise InputError(f"{path} does not load ({reason}); export it again") from None


def _load_file(file: IO[bytes], manifest: Manifest) -> Library:
    if manifest.format == 1:
        from tuner.runtime.format1 import load_on_tvm

        file.seek(0)
        return load_on_tvm(file.read(), manifest)
    return library_of(manifest, SharedObject(file).symbols)
