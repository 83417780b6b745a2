"""Tunes one layer with stock MetaSchedule, as its users would, but spared its slowest import.

The layer is a Relax function with constant weights, which are packed before the first call.
"""

import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from benchmarks.layer import BenchmarkLayer
from benchmarks.stock_imports import import_cpu_intrinsics_only
from benchmarks.tuning import stem_of
from search_spaces import ir
from tuner.schedules.targets import open_target


def tune_stock(text: str, threads: int, trials: int, cache: Path) -> tuple[Path, list[list[float]]]:
    """The library, and for each trial the seconds since the start and those of one call."""
    step = f"stock {text} --threads {threads} --trials {trials}"
    stem = stem_of(step, cache, sources=())
    library, log = stem.with_suffix(".so"), stem.with_suffix(".json")
    if not log.exists():
        print(f"tuning {step}", file=sys.stderr, flush=True)
        arguments = text, threads, trials, library, log
        process = multiprocessing.get_context("spawn").Process(target=_tune, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"{step} failed")
    return library, json.loads(log.read_text())


@derived_object
class _History(ms.measure_callback.PyMeasureCallback):
    """A MetaSchedule callback that records when each trial ended and how fast it ran."""

    def __init__(self, trials: list[list[float]]) -> None:
        self._trials, self._started = trials, time.monotonic()

    def apply(self, _scheduler: Any, _task: int, _tried: Any, _built: Any, results: Any) -> None:
        now = time.monotonic() - self._started
        readings = [list(map(float, result.run_secs or [math.inf])) for result in results]
        self._trials += [[now, sum(each) / len(each)] for each in readings]


def _tune(text: str, threads: int, trials: int, library: Path, log: Path) -> None:
    history: list[list[float]] = []
    callbacks = [*ms.MeasureCallback.create("default"), _History(history)]
    # MetaSchedule's workers are new interpreters, and it prints its progress.
    os.environ |= {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    os.dup2(os.open(log.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    import_cpu_intrinsics_only()
    module, target = _module(BenchmarkLayer(text)), open_target("host", threads).tvm_target
    with tempfile.TemporaryDirectory() as folder:
        database = ms.tune_tir(
            _kernel(module),
            target,
            folder,
            trials,
            builder=ms.builder.LocalBuilder(initializer=import_cpu_intrinsics_only),
            measure_callbacks=callbacks,
            num_tuning_cores="logical",
            seed=1234567,
        )
        with target, database:
            module = relax.transform.MetaScheduleApplyDatabase()(module)
    # It may end early for want of new candidates, as with prime sizes. Many failures are our fault.
    valid = [each for each in history if math.isfinite(each[1])]
    if len(valid) < 0.8 * len(history) or not _kernel(module).attrs.get("tirx.is_scheduled"):
        sys.exit(f"only {len(valid)} of MetaSchedule's {len(history)} trials ran; see its log")
    for step in ("SplitLayoutRewritePreproc", "FoldConstant", "DeadCodeElimination"):
        module = getattr(relax.transform, step)()(module)
    tvm.compile(module, target).export_library(str(library))
    log.write_text(json.dumps(valid))


def _kernel(module: Any) -> Any:
    (func,) = (each for each in module.functions.values() if isinstance(each, tvm.tirx.PrimFunc))
    return func


def _module(layer: BenchmarkLayer) -> Any:
    func, builder = layer.task.original, relax.BlockBuilder()
    inputs = [
        relax.Var(n, relax.TensorType(a.shape, str(a.dtype))) for n, a in layer.inputs.items()
    ]
    result = relax.TensorType(ir.shape_of(func.params[-1]), ir.dtype_of(func.params[-1]))
    arguments = [*inputs, *map(relax.const, layer.constants.values())]
    with builder.function("main", inputs):
        with builder.dataflow():
            kernel = builder.add_func(func.without_attr("global_symbol"), "layer")
            output = builder.emit_output(relax.call_tir(kernel, arguments, result))
        builder.emit_func_output(output)
    return relax.transform.AttachAttrLayoutFreeBuffers()(builder.get())
