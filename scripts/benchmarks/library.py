"""The library's parallel loop and loading, and the speed of untuned and Python exports."""

import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import tuner
from benchmarks import implementations
from benchmarks.interleaved import open_processes, print_table, time_interleaved
from benchmarks.models import MODELS, RUNTIMES, add_folder_option, find_models, random_inputs
from benchmarks.tuning import selection_options
from tuner.cli.options import parse_dims
from tuner.display.figures import figure, short_time
from tuner.runtime.sources import runtime_source
from tuner.system.compiler import compile_files, find_compiler

PARTS = ("pool", "load", "python", "untuned")
SPECS = (
    "matmul:m=128,n=768,k=768,bias=1",
    "matmul:m=127,n=333,k=515",
    "conv2d:c=64,h=56,w=56,k=64,r=3,pad=1,bias=1,relu=1",
    "conv2d:c=512,h=7,w=7,k=512,r=3,pad=1,bias=1,relu=1",
)
LOAD = """
import sys, time, psutil, tuner.runtime.library as library
memory = psutil.Process().memory_info
before, start = memory(), time.perf_counter()
model = library.load(sys.argv[1])
print(time.perf_counter() - start, memory().rss - before.rss)
"""


def main(argv: Sequence[str]) -> None:
    parser = selection_options("library", __doc__, threads=(1, 2))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--megabytes", type=int, default=500, help="of the model that is loaded")
    add_folder_option(parser)
    options = parser.parse_args(argv)
    options.cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.cache) as name:
        folder = Path(name).absolute()
        if "pool" in options.parts:
            _parallel_loop(folder, options.threads)
        if "load" in options.parts:
            _loading(folder, options.megabytes)
        if "python" in options.parts:
            specs = [spec for spec in SPECS if any(word in spec for word in options.only)]
            rows = [_python_row(folder, spec, n) for spec in specs for n in options.threads]
            print_table(["Workload", "Threads", "Library", "`--format python`", "Ratio"], rows)
        if "untuned" in options.parts:
            paths = find_models(options)
            rows = [_untuned_row(folder, path, n) for path in paths for n in options.threads]
            print_table(["Model", "Threads", "`--untuned`", "Runtime", "Its time", "Ratio"], rows)


def _parallel_loop(folder: Path, threads: Sequence[int]) -> None:
    own = Path(__file__).with_name("parallel_loop.c").read_text()
    source = f"#define _GNU_SOURCE\n{runtime_source('pool.c')}{own}"
    command = [*find_compiler(None, None), "-O2", "loop.c", "-lpthread"]
    (program := folder / "loop").write_bytes(compile_files(command, {"loop.c": source}))
    program.chmod(0o700)
    rows = []
    for count in threads:
        team, *times = subprocess.check_output([program, str(count)], text=True).split()
        rows.append([team, *(f"{each} ns" for each in times)])
    print_table(["Threads", "A loop with nothing to do", "One in which all threads meet"], rows)


def _loading(folder: Path, megabytes: int) -> None:
    import onnx
    from onnx import helper, numpy_helper

    width, random = 2048, np.random.default_rng(0)
    layers = range(max(round(megabytes * 1e6 / (4 * width**2)), 1))
    weights = [random.standard_normal((width, width), "f") / np.float32(width**0.5) for _ in layers]
    graph = helper.make_graph(
        [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in layers],
        "layers",
        [helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, [1, width])],
        [helper.make_empty_tensor_value_info(f"x{len(layers)}")],
        [numpy_helper.from_array(each, f"w{i}") for i, each in enumerate(weights)],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), folder / "large.onnx")
    start = time.perf_counter()
    path = _export(folder / "large.onnx", folder / "large.so", 1)
    exporting = time.perf_counter() - start
    seconds, grown = map(float, subprocess.check_output([sys.executable, "-c", LOAD, path]).split())
    sizes = sum(each.nbytes for each in weights), path.stat().st_size, grown
    print_table(
        ["Weights", "Library", "Memory that loading takes", "Loading", "Export, with its checks"],
        [[*(f"{size / 1e6:.1f} MB" for size in sizes), *map(short_time, (seconds, exporting))]],
    )


def _python_row(folder: Path, spec: str, threads: int) -> list[str]:
    library, script = (_export(spec, folder / f"kernel.{end}", threads) for end in ("so", "py"))
    constants = random_inputs(library)
    first = next(iter(constants))
    inputs, (output,) = {first: constants.pop(first)}, tuner.load(library).outputs
    setups = {
        "ours": partial(implementations.ours, library, inputs, constants),
        "python": partial(_plain_tvm, script, inputs, constants, output.shape, threads),
    }
    with open_processes(list(setups)) as processes:
        times, results = time_interleaved(processes, setups)
    np.testing.assert_allclose(results["python"], results["ours"], rtol=1e-3, atol=1e-2)
    ratio = figure(times["python"] / times["ours"], "x")
    return [spec, str(threads), *map(short_time, times.values()), ratio]


def _plain_tvm(
    script: Path,
    inputs: implementations.Arrays,
    constants: implementations.Arrays,
    shape: tuple[int, ...],
    threads: int,
) -> implementations.Call:
    implementations.use_tvm_threads(threads)
    import tvm

    kernel = runpy.run_path(str(script))["build"](*constants.values())
    tensors = [tvm.runtime.tensor(array) for array in (*inputs.values(), np.empty(shape, "f"))]
    result = np.from_dlpack(tensors[-1])
    return lambda: kernel(*tensors) or result


def _untuned_row(folder: Path, model: Path, threads: int) -> list[str]:
    library = _export(
        model, folder / "model.so", threads, dims=parse_dims(MODELS[model.name][1::2])
    )
    inputs, (runtime, peer) = random_inputs(library), RUNTIMES[model.suffix]
    setups = {
        "ours": partial(implementations.ours, library, inputs, {}),
        runtime: partial(peer, model, inputs, threads),
    }
    with open_processes(list(setups)) as processes:
        ours, theirs = time_interleaved(processes, setups)[0].values()
    ratio = figure(theirs / ours, "x")
    return [model.name, str(threads), short_time(ours), runtime, short_time(theirs), ratio]


def _export(workload: str | Path, output: Path, threads: int, **options: object) -> Path:
    """From guesses alone, whatever the default database holds."""
    nowhere = output.with_name("none.db")
    return tuner.export(workload, output, threads=threads, untuned=True, db=nowhere, **options).path
