"""What a remote device is made of, and the name that its results are stored under."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from search_spaces.cpu.cpuinfo import CpuInfo, biggest_cpu, cache_bytes
from search_spaces.cpu.hardware import CPUINFO_FLAGS, cluster_name
from tuner.measure.remote.harness import Harness
from tuner.system.machine import STABLE_FACTS, cores_within_quota, short_model


@dataclass(frozen=True)
class Hardware:
    """The facts of a remote device that decide its timings.

    Neither host nor address is among them, so like boards share results however they are
    reached, and whichever of them are up. `cpu_name` is LLVM's, where the server knows it.
    """

    architecture: str
    model: str
    cores: int
    facts: tuple[str, ...]
    flags: frozenset[str] | None = field(compare=False)
    caches: dict[int, int] = field(compare=False)
    cpu_name: str | None = field(compare=False)

    @property
    def name(self) -> str:
        """Such as `Raspberry Pi 5 Model B x4 1a2b3c`: the model, the cores and a digest."""
        described = "\n".join([self.architecture, self.model, str(self.cores), *self.facts])
        digest = hashlib.sha256(described.encode()).hexdigest()[:6]
        return f"{self.model} x{self.cores} {digest}"


def describe(harness: Harness, architecture: str) -> Hardware:
    cpus, cpuinfo = harness.cpus(), CpuInfo(harness.read)
    flags, caches = cpuinfo.flags, cache_bytes(harness.read, cpus[0])
    values = {key: sorted(set(cpuinfo.values(key, cpus))) for key in _FACTS}
    facts = [f"{key}: {', '.join(each)}" for key, each in values.items()]
    known = (flags or frozenset()) & set(CPUINFO_FLAGS.get(architecture, {}).values())
    flags = flags if known else None  # an emulator shows those of the machine under it
    # A RISC-V board keeps the name that it had before its features were read.
    facts += [] if architecture == "riscv64" else sorted(known)
    facts.append(f"caches: {sorted(caches.items())}")
    model = next(iter(values["model name"] + values["uarch"]), architecture)
    if architecture != "x86_64":
        # One core goes into many boards at many speeds. On x86 the model says it all, and the
        # top speed differs from chip to chip.
        speeds = {harness.read(_TOP_SPEED.format(cpu)).strip() for cpu in (cpus[0], cpus[-1])}
        facts += sorted(speeds)
        model = harness.read("/proc/device-tree/model").partition(" Rev ")[0] or model
    return Hardware(
        architecture,
        short_model("".join(filter(str.isprintable, model))),
        cores_within_quota(len(cpus), harness.read),
        tuple(facts),
        flags,
        caches if len(values["CPU part"]) < 2 else _big_caches(harness, cpus),
        cluster_name(cpus, harness.read) or _cpu_name(harness),
    )


_FACTS = (*STABLE_FACTS, "model name", "uarch")
_TOP_SPEED = "/sys/devices/system/cpu/cpu{}/cpufreq/cpuinfo_max_freq"


def _big_caches(harness: Harness, cpus: Sequence[int]) -> dict[int, int]:
    return cache_bytes(harness.read, biggest_cpu(cpus, harness.read))


def _cpu_name(harness: Harness) -> str | None:
    ask = harness.session.function("target.llvm_get_system_cpu")
    return None if ask is None else str(harness.session.call(ask))
