"""A winner's share of what its hardware can do at best."""

import re
from dataclasses import dataclass, field

from search_spaces.target import Target
from tuner.display.figures import figure
from tuner.errors import InputError
from tuner.report.accelerator_use import peak_per_cycle
from tuner.report.history import History
from tuner.report.peak import Peak, measure_peak
from tuner.system.faults import Fault
from tuner.system.machine import available_cores, local_device_name

# A task's label names its element type unless that is float32.
_DTYPE = re.compile(r" (u?int\d+|b?float\d+\w*|bool)\b")


@dataclass(frozen=True)
class Utilization:
    """A winner's `share` of a peak. `basis` describes that peak, or says why none is known."""

    share: float | None
    basis: str


@dataclass
class Peaks:
    """A cache of the targets' peaks, each measured when it is first needed."""

    _measured: dict[Target, Peak | None] = field(default_factory=dict)

    def utilization(self, history: History, flops: int, target: Target | None) -> Utilization:
        if not history.cost or not flops:
            return Utilization(None, "there is no timed arithmetic")
        rate = flops / history.cost
        if history.simulated:
            if target is None or target.accelerator is None:
                return Utilization(None, "give the accelerator's description with --target")
            if not (most := peak_per_cycle(target.accelerator)):
                return Utilization(None, "the accelerator does not multiply")
            return Utilization(rate / most, f"{most:,g} operations a cycle, from its description")
        if history.scope.device != local_device_name() or target is None:
            return Utilization(None, "it was measured on another device")
        dtype = found[1] if (found := _DTYPE.search(history.label)) else "float32"
        if dtype not in ("float32", "int8", "uint8"):
            return Utilization(None, f"none is measured for {dtype}")
        peak = self._peak(target)
        if not (peak and (most := peak.fp32 if dtype == "float32" else peak.int8)):
            return Utilization(None, "it cannot be measured here")
        unit = "GFLOP/s in fp32" if dtype == "float32" else "GOP/s in int8"
        return Utilization(rate / most, f"{figure(most / 1e9)} {unit}, measured for this report")

    def _peak(self, target: Target) -> Peak | None:
        if target not in self._measured and target.threads <= available_cores():
            try:
                self._measured[target] = measure_peak(target)
            except (InputError, Fault):
                self._measured[target] = None
        return self._measured.get(target)
