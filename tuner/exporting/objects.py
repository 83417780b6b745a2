"""Compiles a library's functions to object files, on all cores."""

import multiprocessing
import pickle
from collections.abc import Mapping
from pathlib import Path

from search_spaces.cpu.scratch import Scratch
from search_spaces.cpu.target import CpuTarget
from search_spaces.ir import PrimFunc
from tuner.system.machine import available_cores
from tuner.system.workers import in_worker

_FUNCTIONS_PER_PROCESS = 2


def write_objects(
    target: CpuTarget, functions: Mapping[str, PrimFunc], folder: Path
) -> tuple[list[str], Scratch]:
    """Returns the names of the files, and the scratch memory that suffices for any function."""
    # Threads would not do, since LLVM's options are global. Only a worker forks: whatever ends it
    # ends its children too.
    most = available_cores() if in_worker() else 1
    count = max(min(most, len(functions) // _FUNCTIONS_PER_PROCESS), 1)
    files = [folder / f"kernels{share}.o" for share in range(count)]

    def compile_share(share: int) -> None:
        chosen = {name: functions[name] for name in sorted(functions)[share::count]}
        module, scratch = target.build_with_scratch(chosen)
        module.write_to_file(str(files[share]))
        files[share].with_suffix(".scratch").write_bytes(pickle.dumps(scratch))

    fork = multiprocessing.get_context("fork").Process
    children = {share: fork(target=compile_share, args=(share,)) for share in range(1, count)}
    for child in children.values():
        child.start()
    compile_share(0)
    for share, child in children.items():
        child.join()
        if child.exitcode:
            compile_share(share)  # to raise its error here
    needs = (pickle.loads(file.with_suffix(".scratch").read_bytes()) for file in files)
    return [file.name for file in files], Scratch.most(needs)
