"""What the user said about devices besides which they are."""

from dataclasses import dataclass, field
from pathlib import Path

from tuner.system.limits import Limits


@dataclass(frozen=True)
class DeviceOptions:
    """`driver` is an accelerator's C driver, `cc` the C compiler, and `name` the device's name."""

    limits: Limits = field(default_factory=Limits)
    driver: Path | None = None
    cc: str | None = None
    name: str | None = None
