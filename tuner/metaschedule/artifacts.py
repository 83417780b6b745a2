"""What a worker does for our Builder."""

from pathlib import Path
from typing import Any

import tvm
from tvm.support.tar import tar

from tuner.system.exceptions import as_fault


def build_artifact(module: Any, target: Any, path: Path) -> None:
    """Writes the archive of objects that every stock runner loads."""
    try:
        # The runner passes weights that are packed already.
        module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(
            module
        )
        tvm.tirx.build(module, target).export_library(str(path), fcompile=tar)
    except Exception as error:
        raise as_fault(error, "build_error") from None
