import pytest

import tuner
from tuner.graph import memory
from tuner.system import machine


@pytest.mark.parametrize(("mebibytes", "purpose"), [(2, "for its tensors"), (8, "to be checked")])
def test_tuning_refuses_what_its_cgroup_cannot_hold(tmp_path, monkeypatch, mebibytes, purpose):
    """The tensors take 3 MiB, and checking them takes 16."""
    (tmp_path / "memory.max").write_text(str(mebibytes * 2**20))
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    # The limit is read once in a process, and this one must not outlive the test.
    monkeypatch.setattr(memory, "_present_memory", machine.total_memory)
    with pytest.raises(tuner.InputError, match=f"{purpose}.*use smaller sizes"):
        tuner.tune("matmul:m=512,n=512,k=512", trials=1, db=tmp_path / "t.db")
    assert not (tmp_path / "t.db").exists()
