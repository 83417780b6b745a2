import os
import re

import pytest

from tuner.system import machine


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    (tmp_path / "cpu").mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_cores_are_within_affinity_and_quota(cgroup, files, cores):
    for name, text in files.items():
        (cgroup / name).write_text(text)
    assert machine.available_cores() == cores


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}),
        (
            "5:cpuset:/other\n4:cpu,cpuacct:/pod/job\n0::/",
            {"cpu/pod/cpu.cfs_quota_us": "250000", "cpu/pod/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_the_quota_of_any_enclosing_cgroup_counts(line, files):
    texts = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    texts["/proc/self/cgroup"] = line
    assert machine.cores_within_quota(8, lambda path: texts.get(path, "")) == 2


def test_memory_is_within_the_cgroups_limit(cgroup):
    (cgroup / "memory.max").write_text("1048576\n")
    assert machine.total_memory() == 2**20


def test_the_name_tells_hosts_apart_and_holds_no_address(monkeypatch):
    def name_on(host):
        monkeypatch.setattr("platform.node", lambda: host)
        return machine.local_device_name()

    assert re.fullmatch(r"alpha .+ [0-9a-f]{6}", name_on("alpha.example.org"))
    assert name_on("alpha")[-6:] != name_on("beta")[-6:]
    assert name_on("ip-10-0-0-7.internal") == name_on("10.0.0.8")
