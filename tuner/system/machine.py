"""What this machine is called and what it offers. Nothing here imports TVM."""

import errno
import hashlib
import math
import os
import platform
import re
import tempfile
from pathlib import Path

from search_spaces.cpu.cpuinfo import CpuInfo, Read, allowed_cpus, own_clusters, read_local
from tuner.errors import InputError

CGROUP_ROOT = Path("/sys/fs/cgroup")
#: Entries of /proc/cpuinfo that no reboot or kernel update changes.
STABLE_FACTS = ("vendor_id", "cpu family", "model", "stepping", "cache size", "CPU part")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN)
_ROOM_FOR_A_BUILD = 4 * 2**20


def local_device_name() -> str:
    """Such as `myhost AMD EPYC 1a2b3c`: the host, the CPU's model and a digest of both.

    The digest also covers the CPU's family, stepping and cache, so a virtual machine that moves to
    other hardware gets a new name, as does a process that is kept to big or to little cores.
    Nothing that a reboot or a kernel update changes is in it.
    """
    host, fact = _host_name(), CpuInfo().first
    model = fact("model name") or fact("uarch") or platform.machine()
    described = [host, platform.machine(), model, *map(fact, STABLE_FACTS)]
    described += own_clusters(allowed_cpus())
    digest = hashlib.sha256("\n".join(described).encode()).hexdigest()[:6]
    return " ".join([*host.split(), *short_model(model).split(), digest])


def short_model(model: str) -> str:
    return " ".join(re.sub(r"\((R|TM)\)|@.*|\b(\d+-Core|CPU|Processor)\b", " ", model).split())


def available_cores() -> int:
    """The logical CPUs that this process may use, within its affinity and its cgroup's quota."""
    return cores_within_quota(len(allowed_cpus()), read_local)


def cores_within_quota(cores: int, read: Read) -> int:
    quotas = [_numbers(folder / "cpu.max", read) for folder in _cgroups(read)]
    for old in _cgroups(read, "cpu"):
        quota = _numbers(old / "cpu.cfs_quota_us", read)
        quotas.append(quota + _numbers(old / "cpu.cfs_period_us", read))
    # Rounded down: a thread beyond the quota would have the whole group throttled while timing.
    limits = [quota[0] // quota[1] for quota in quotas if len(quota) == 2]
    return max(1, min([cores, *limits]))


def total_memory() -> int:
    """The bytes of memory that this process may use, within its cgroup's limit."""
    files = [folder / "memory.max" for folder in _cgroups(read_local)]
    files += [folder / "memory.limit_in_bytes" for folder in _cgroups(read_local, "memory")]
    physical = math.prod(os.sysconf(name) for name in ("SC_PAGE_SIZE", "SC_PHYS_PAGES"))
    return min([physical, *(limit for file in files for limit in _numbers(file, read_local))])


def require_sound_machine(failure: str) -> None:
    """Raises InputError if the machine may be to blame for a step that failed with this text.

    A full disk shows in many ways, even as a crash without a word, so the disk itself is tried.
    """
    kept = "No trial is blamed for it"
    try:
        if lacking := [code for code in _DISK_ERRORS if os.strerror(code) in failure]:
            raise OSError(lacking[0], os.strerror(lacking[0]))
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_ROOM_FOR_A_BUILD))
    except OSError as error:
        if error.errno in _DISK_ERRORS or not tempfile.tempdir:
            raise InputError(
                f"cannot write temporary files in {tempfile.tempdir or 'TMPDIR'} "
                f"({error.strerror}); free some space, or set TMPDIR to another folder. {kept}"
            ) from None
        failure = str(error)
    for code in _RESOURCE_ERRORS:
        if os.strerror(code) in failure:
            raise InputError(
                f"this machine has run out of files or processes ({os.strerror(code)}); "
                f"raise its ulimit, or close other programs. {kept}"
            )


def _host_name() -> str:
    name = platform.node()
    # Clouds name a host after its address, which the next boot may change.
    if re.search(r"\d+([.-]\d+){3}|:", name):
        return ""
    return name.partition(".")[0]


def _cgroups(read: Read, controller: str = "") -> list[Path]:
    """The folders of the process's cgroup and those above it. Version 1 has a `controller`."""
    lines = (line.split(":", 2) for line in read("/proc/self/cgroup").splitlines())
    paths = [each[2] for each in lines if len(each) == 3 and controller in each[1].split(",")]
    relative = Path(paths[0].lstrip("/") if paths else "")
    return [CGROUP_ROOT / controller / folder for folder in (relative, *relative.parents)]


def _numbers(file: Path, read: Read) -> list[int]:
    return [int(word) for word in read(str(file)).split() if word.isdigit()]
