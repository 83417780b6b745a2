import subprocess
import sys

from tuner.system.output import replacing

KILLED_WHILE_WRITING = """
import os, pathlib, signal
from tuner.system.output import replacing
with replacing(pathlib.Path("killed.so"), ".so") as draft:
    draft.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_export_removes_what_a_killed_one_left_and_spares_a_running_one(tmp_path):
    with replacing(tmp_path / "running.so", ".so") as running:
        running.write_text("running")
        subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING], cwd=tmp_path)
        assert len(list(tmp_path.iterdir())) == 2
        with replacing(tmp_path / "next.so", ".so") as draft:
            draft.write_text("next")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["next.so", "running.so"]
