"""From TVM's targets to ours, and the name of the device that results belong to."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import tvm

from search_spaces.cpu.target import CpuTarget
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.measure.devices import device_name
from tuner.schedules.targets import open_target
from tuner.system.machine import available_cores

_CPU_KEYS = ("kind", "mtriple", "mcpu", "mattr")


def cpu_target(target: Any = None, threads: int | None = None) -> CpuTarget:
    """`target` is TVM's, its options, or the text of `--target`.

    None stands for the target of the enclosing `with target:`, or else for this machine.
    """
    if threads is not None and (type(threads) is not int or threads < 1):
        raise InputError(f"threads is {threads!r}; give a whole number from 1")
    if target is None:
        target = tvm.target.Target.current(allow_none=True)
    if isinstance(target, tvm.target.Target):
        target = json.loads(str(target))
    if isinstance(target, str) and target.strip() == "llvm":
        target = {"kind": "llvm"}
    if isinstance(target, Mapping):
        if target.get("kind") != "llvm":
            raise InputError(f"the target's kind is {target.get('kind')}; only llvm is supported")
        cores = target.get("num-cores")
        threads = threads or (cores if isinstance(cores, int) and cores > 0 else None)
        target = json.dumps({key: target[key] for key in _CPU_KEYS if key in target})
    found = _opened(target, threads or available_cores())
    if found.cpu is None:
        raise InputError(f"{target} is an accelerator; use tuner.relax.Offload for it")
    return CpuTarget(found.cpu, found.threads)


def stored_device(device: str | None, target: Target) -> str:
    """`device` is what `--device` takes, or else a name under which results are stored."""
    if device is not None and not device.strip():
        raise InputError("the device is empty; give local, an address or a device's name")
    if device is None or device.strip().lower() in ("local", "sim") or "://" in device:
        return device_name(device, target)
    return device.strip()


_opened = functools.lru_cache(16)(open_target)
