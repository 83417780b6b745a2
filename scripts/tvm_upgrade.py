#!/usr/bin/env python
"""Shows that stored results outlive a change of TVM.

    scripts/tvm_upgrade.py OTHER_ENV/bin/python

It stores a schedule with layout changes for a matmul and a convolution. Each Python, which needs
only its own apache-tvm, then works out the tasks' identities, replays the traces, and runs the
kernels. TVM's own hash and object graph are shown beside them. The exit status is 1 on a mismatch.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import tvm
import tvm_ffi

ROOT = Path(__file__).resolve().parent.parent
SPECS = ("matmul:m=24,n=64,k=32,bias=1", "conv2d:c=8,h=6,w=6,k=32,r=3,pad=1,relu=1")
# The identity reads nodes through TVM's Python classes. TVM 0.26 has other names for two of them,
# and calls their `source` field `buffer`. Following such renamings is all that an upgrade takes.
RENAMED = {"BufferLoad": "TensorLoad", "BufferRegion": "TensorRegion"}
OURS = ("workload_id", "scheduled", "output")


def stored(spec):
    """A task as text, the trace of its first guess, and what TVM itself would have stored."""
    from tuner.schedules.spaces import default_candidate
    from tuner.schedules.targets import open_target
    from tuner.workloads.loading import load_workload

    task = load_workload(spec, {}).tasks[0].task
    trace = default_candidate(task, open_target("x86-64-v3", 1)).trace
    if "TransformLayout" not in trace:
        raise SystemExit(f"the schedule of {spec} changes no layout, so it would show nothing")
    return {
        "script": task.func.script(),
        "constants": sorted(task.constants),
        "trace": trace,
        "graph": tvm.ir.save_json(task.func),
    }


def examine(entry):
    """What this process's TVM makes of one stored task."""
    from search_spaces.task import Task
    from search_spaces.traces import apply_trace
    from tuner.graph.identity import workload_id

    for former, name in RENAMED.items():
        if not hasattr(tvm.ir, name):
            kind = getattr(tvm.tirx, former)
            kind.__name__, kind.source = name, kind.buffer
    func = tvm.script.from_source(entry["script"])
    schedule = tvm.s_tir.Schedule(func, seed=1)
    apply_trace(entry["trace"], schedule)
    scheduled = schedule.mod["main"]
    buffers = scheduled.body.block.alloc_buffers
    output = run(scheduled)
    return {
        "tvm": tvm.__version__,
        "structural_hash": f"{tvm_ffi.structural_hash(func) % 2**64:016x}",
        "loads_graph": loads(entry["graph"]),
        "workload_id": workload_id(Task.of(func, entry["constants"])),
        "scheduled": " ".join("x".join(str(int(n)) for n in each.shape) for each in buffers),
        "output": hashlib.sha256(output.tobytes()).hexdigest()[:12],
        "right": bool(np.array_equal(output, run(func))),
    }


def run(func):
    """On small whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(0)
    shapes = [[int(extent) for extent in param.shape] for param in func.params]
    arrays = [tvm.runtime.tensor(rng.integers(-4, 5, each).astype("float32")) for each in shapes]
    tvm.tirx.build(func, "llvm")["main"](*arrays)
    return arrays[-1].numpy()


def loads(graph):
    try:
        tvm.ir.load_json(graph)
    except Exception:
        return False
    return True


def examine_with(python, entries):
    done = subprocess.run(
        [python, __file__, "--examine"],
        input=json.dumps(entries),
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    )
    if done.returncode:
        raise SystemExit(f"{python} failed:\n{done.stderr}")
    return json.loads(done.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pythons", nargs="*", metavar="PYTHON", help="default: this one, anew")
    parser.add_argument("--examine", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.examine:
        print(json.dumps([examine(entry) for entry in json.load(sys.stdin)]))
        return 0
    entries = [stored(spec) for spec in SPECS]
    answers = [[examine(entry) for entry in entries]]
    answers += [examine_with(python, entries) for python in options.pythons or [sys.executable]]
    agreed = True
    for spec, found in zip(SPECS, zip(*answers, strict=True), strict=True):
        print(spec)
        for key in found[0]:
            print(f"  {key:16}", *(f"{each[key]!s:36}" for each in found))
        agreed &= all(each["right"] and each[k] == found[0][k] for each in found for k in OURS)
    print("Identities and schedules agree." if agreed else "Identities or schedules DIFFER.")
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main())
