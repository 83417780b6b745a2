"""What the user said about devices besides which they are."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner.system.limits import Limits


@dataclass(frozen=True)
class DeviceOptions:
    """The options of a run's devices: an accelerator's C `driver`, the compiler and a `name`."""

    limits: Limits = field(default_factory=Limits)
    driver: Path | None = None
    cc: str | None = None
    name: str | None = None


def is_remote(text: str) -> bool:
    """Whether the text of `--device` is the address of a server or a tracker."""
    return text.lower().startswith(("rpc://", "tracker://"))
