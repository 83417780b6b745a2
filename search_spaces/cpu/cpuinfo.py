"""The one reader of what Linux says about a CPU, here or on a device. It does not import TVM."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

#: Gives a file's text, on this machine or another, and is empty for one that is missing.
Read = Callable[[str], str]


def read_local(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


class CpuInfo:
    """The entries of a machine's /proc/cpuinfo. `text` is empty where there is no such file."""

    def __init__(self, read: Read = read_local) -> None:
        self.text = read("/proc/cpuinfo")

    def values(self, key: str, cpus: Collection[int] | None = None) -> list[str]:
        """What is listed under the key, for all CPUs or for those numbers."""
        values, is_wanted = [], True
        for line in self.text.splitlines():
            name, _, value = (part.strip() for part in line.partition(":"))
            if name == "processor" and value.isdigit():
                is_wanted = cpus is None or int(value) in cpus
            if name == key and is_wanted:
                values.append(value)
        return values

    def first(self, key: str) -> str:
        return next(iter(self.values(key)), "")

    @property
    def flags(self) -> frozenset[str] | None:
        """The CPU's features, or None where there is no such list."""
        if isa := re.match(r"rv64([a-y]+)", self.first("isa")):
            return frozenset(isa[1].replace("g", "imafd"))  # RISC-V spells them as letters
        return frozenset((self.first("flags") or self.first("Features")).split()) or None


def cache_bytes(read: Read = read_local, number: int = 0) -> dict[int, int]:
    """The sizes of one CPU's data caches, by level."""
    sizes = {}
    for index in range(3):
        cache = f"/sys/devices/system/cpu/cpu{number}/cache/index{index}"
        level, kind, size = (read(f"{cache}/{name}").strip() for name in ("level", "type", "size"))
        if level in ("1", "2") and kind != "Instruction" and re.fullmatch(r"[1-9]\d*K", size):
            sizes[int(level)] = int(size[:-1]) * 1024
    return sizes


def allowed_cpus() -> list[int]:
    """The numbers of the CPUs in this process's affinity."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def biggest_cpu(cpus: Sequence[int], read: Read = read_local) -> int:
    """The first of the most capable among these CPUs, where there are big and little ones."""

    def capacity(number: int) -> int:
        text = read(f"/sys/devices/system/cpu/cpu{number}/cpu_capacity").strip()
        return int(text) if text.isdigit() else 0

    return max(cpus, key=capacity)


def own_clusters(cpus: Collection[int], read: Read = read_local) -> list[str]:
    """The kinds of core among these CPUs, if the machine has others too; otherwise nothing."""
    cpuinfo = CpuInfo(read)
    every = {int(each) for each in cpuinfo.values("processor") if each.isdigit()}
    if every <= set(cpus):
        return []
    kinds = {n: f"{cpuinfo.values('CPU part', [n])} {cache_bytes(read, n)}" for n in every}
    ours = {kinds[number] for number in cpus if number in kinds}
    return sorted(ours) if ours < set(kinds.values()) else []
