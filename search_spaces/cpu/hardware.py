"""What a CPU offers, as LLVM and the operating system report it."""

import difflib
import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import tvm
from tvm.target import codegen

from search_spaces.cpu.cpuinfo import (
    CpuInfo,
    Read,
    allowed_cpus,
    biggest_cpu,
    cache_bytes,
    read_local,
)
from search_spaces.errors import NotApplicable, TargetError

# The first triple that knows a CPU's name decides its architecture.
_TRIPLES = {
    "x86_64": "x86_64-linux-gnu",
    "aarch64": "aarch64-linux-gnu",
    "riscv64": "riscv64-linux-gnu",
}
ARCHITECTURES = tuple(_TRIPLES)
# Features that decide which instructions a kernel holds, and their names in /proc/cpuinfo.
CPUINFO_FLAGS = {
    "x86_64": {
        "sse4.1": "sse4_1",
        "sse4.2": "sse4_2",
        "avx": "avx",
        "avx2": "avx2",
        "fma": "fma",
        "f16c": "f16c",
        "bmi2": "bmi2",
        "avxvnni": "avx_vnni",
        "avx512f": "avx512f",
        "avx512bw": "avx512bw",
        "avx512dq": "avx512dq",
        "avx512vl": "avx512vl",
        "avx512vbmi": "avx512vbmi",
        "avx512vbmi2": "avx512_vbmi2",
        "avx512vnni": "avx512_vnni",
        "avx512bf16": "avx512_bf16",
        "avx512fp16": "avx512_fp16",
    },
    "aarch64": {
        "neon": "asimd",
        "dotprod": "asimddp",
        "fullfp16": "asimdhp",
        "i8mm": "i8mm",
        "sve": "sve",
        "sve2": "sve2",
    },
    "riscv64": {letter: letter for letter in "mafdcv"},
}
# What Linux needs of any RISC-V CPU. LLVM's generic one has none of it, not even floating point.
_RISCV_BASE = ("+m", "+a", "+f", "+d", "+c")
# Arm's cores that are paired in big and little clusters, by their `CPU part` in /proc/cpuinfo.
_ARM_PARTS = {
    **{"0xd03": "cortex-a53", "0xd04": "cortex-a35", "0xd05": "cortex-a55", "0xd07": "cortex-a57"},
    **{"0xd08": "cortex-a72", "0xd09": "cortex-a73", "0xd0a": "cortex-a75", "0xd0b": "cortex-a76"},
    **{"0xd0d": "cortex-a77", "0xd41": "cortex-a78", "0xd44": "cortex-x1", "0xd46": "cortex-a510"},
    **{"0xd47": "cortex-a710", "0xd48": "cortex-x2", "0xd4d": "cortex-a715", "0xd4e": "cortex-x3"},
    **{"0xd80": "cortex-a520", "0xd81": "cortex-a720", "0xd82": "cortex-x4"},
}
_JSON_KEYS = {"kind", "mtriple", "mcpu", "mattr", "mabi", "num-cores", "keys", "tag"}


@dataclass(frozen=True)
class Cpu:
    """A CPU model as LLVM names it, with the sizes of its caches.

    `attributes` add to or take from the features of `name`, as in `+dotprod` or `-avx512f`.
    """

    architecture: str
    name: str
    attributes: tuple[str, ...] = ()
    l1_bytes: int = 32 * 1024
    l2_bytes: int = 512 * 1024

    @property
    def key(self) -> str:
        return " ".join([self.architecture, self.name, *self.attributes])

    @property
    def triple(self) -> str:
        if self.architecture == host_architecture() and platform.system() != "Linux":
            return str(codegen.llvm_get_system_triple())
        return _TRIPLES[self.architecture]

    @property
    def tvm_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"kind": "llvm", "mtriple": self.triple, "mcpu": self.name}
        is_bare = self.architecture == "riscv64" and self.name.startswith("generic")
        if attributes := [*(_RISCV_BASE if is_bare else ()), *self.attributes]:
            options["mattr"] = attributes
        if self.architecture == "riscv64":
            options["mabi"] = "lp64d"
        return options

    @cached_property
    def features(self) -> frozenset[str]:
        target = tvm.target.Target(self.tvm_options)
        return frozenset(str(name) for name in codegen.llvm_get_cpu_features(target))

    @property
    def required_flags(self) -> tuple[str, ...]:
        """What /proc/cpuinfo lists on a machine that can run this CPU's code."""
        flags = CPUINFO_FLAGS.get(self.architecture, {})
        return tuple(flag for feature, flag in flags.items() if feature in self.features)

    @property
    def vector_bytes(self) -> int:
        if "avx512f" in self.features:
            return 64
        return 32 if "avx" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.architecture == "x86_64" and "avx512f" not in self.features else 32


def cpu_of(target: object) -> Cpu:
    if not isinstance(cpu := getattr(target, "cpu", None), Cpu):
        raise NotApplicable("the target is not a CPU")
    return cpu


def parse_cpu(text: str) -> Cpu:
    """From `host`, an LLVM CPU name, a stored key or a TVM target in JSON."""
    if text.lstrip().startswith("{"):
        return _from_json(text)
    words = text.lower().split()
    if words == ["host"]:
        return host_cpu()
    architecture = words.pop(0) if words and words[0] in _TRIPLES else None
    if not words or words[0] == "llvm" or any(word[0] not in "+-" for word in words[1:]):
        raise TargetError(f"{text!r} is not a target; give host, or a CPU name such as znver3")
    return _checked_cpu(architecture, words[0], words[1:])


def host_architecture() -> str:
    machine = platform.machine().lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)


def host_flags() -> frozenset[str] | None:
    return CpuInfo().flags


def host_cpu() -> Cpu:
    if host_architecture() not in _TRIPLES:
        raise TargetError(f"{host_architecture()} is not supported; use {', '.join(_TRIPLES)}")
    cpus = allowed_cpus()
    name = cluster_name(cpus) or str(codegen.llvm_get_system_cpu())
    cpu = machine_cpu(host_architecture(), name, host_flags())
    return with_caches(cpu, cache_bytes(number=biggest_cpu(cpus)))


def cluster_name(cpus: Sequence[int], read: Read = read_local) -> str | None:
    """LLVM's name for an Arm cluster that a process is kept to. LLVM itself ignores affinity."""
    cpuinfo = CpuInfo(read)
    if set(cpuinfo.values("CPU part", cpus)) == set(cpuinfo.values("CPU part")):
        return None
    parts = cpuinfo.values("CPU part", [biggest_cpu(cpus, read)])
    return _ARM_PARTS.get(parts[0]) if parts else None


def machine_cpu(architecture: str, name: str, flags: frozenset[str] | None) -> Cpu:
    """A virtual machine may hide features of its CPU model, or be newer than LLVM's list."""
    if (architecture, name) == ("riscv64", "generic"):
        name = "generic-rv64"
    model = Cpu(architecture, name)
    attributes = [
        ("+" if flag in flags else "-") + feature
        for feature, flag in CPUINFO_FLAGS.get(architecture, {}).items()
        if flags is not None and (flag in flags) != (feature in model.features)
    ]
    return Cpu(architecture, name, tuple(sorted(attributes)))


def missing_flags(cpu: Cpu, flags: frozenset[str] | None) -> list[str]:
    return [flag for flag in cpu.required_flags if flags and flag not in flags]


def with_caches(cpu: Cpu, sizes: Mapping[int, int]) -> Cpu:
    return replace(cpu, l1_bytes=sizes.get(1, Cpu.l1_bytes), l2_bytes=sizes.get(2, Cpu.l2_bytes))


def _from_json(text: str) -> Cpu:
    example = '{"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"}'
    try:
        options = json.loads(text)
    except json.JSONDecodeError as error:
        raise TargetError(f"the target is not valid JSON ({error}); write {example}") from None
    if options.get("kind") != "llvm":
        raise TargetError(f"the target's kind is not llvm; write {example}")
    if unknown := sorted(set(options) - _JSON_KEYS):
        raise TargetError(f"the target has the key {unknown[0]!r}; use mtriple, mcpu and mattr")
    architecture = str(options.get("mtriple", "")).partition("-")[0] or None
    architecture = "aarch64" if architecture == "arm64" else architecture
    if architecture and architecture not in _TRIPLES:
        raise TargetError(f"{architecture} is not supported; use one of {', '.join(_TRIPLES)}")
    attributes = options.get("mattr", [])
    if not isinstance(attributes, list):
        attributes = str(attributes).split(",")
    generic = {"x86_64": "x86-64", "aarch64": "generic", "riscv64": "generic-rv64"}
    name = options.get("mcpu") or generic[architecture or host_architecture()]
    return _checked_cpu(architecture, str(name), [str(each).strip() for each in attributes])


def _checked_cpu(architecture: str | None, name: str, attributes: list[str]) -> Cpu:
    # TVM would take an unknown name as a generic CPU, and the kernels would just be slow.
    known: dict[str, str] = {}
    for each in [architecture] if architecture else [host_architecture(), *_TRIPLES]:
        target = tvm.target.Target({"kind": "llvm", "mtriple": _TRIPLES[each]})
        known = dict.fromkeys(map(str, codegen.llvm_get_cpu_archlist(target)), each) | known
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        fix = f"did you mean {close[0]}?" if close else "give host, or a name such as znver3"
        raise TargetError(f"LLVM knows no CPU named {name!r}; {fix}")
    cpu = Cpu(known[name], name, tuple(sorted(set(attributes))))
    for attribute in attributes:
        if attribute[:1] != "-" and not (attribute[:1] == "+" and attribute[1:] in cpu.features):
            raise TargetError(f"{name} has no feature {attribute!r}; write it as +avx2 or -avx2")
    return host_cpu() if cpu.key == host_cpu().key else cpu
