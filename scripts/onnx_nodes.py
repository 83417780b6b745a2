#!/usr/bin/env python3
"""Runs ONNX's own node tests through the reader, and counts those that are right.

Shapes and axes are given as constants. A case is right if each of its tasks, scheduled as its
first trial would be, passes the tuner's check, and if those kernels give the test's outputs within
the test's own tolerance. Those outputs have rounding errors of their own, so an element may instead
be that close to what ONNX's reference gives in float64. Any other case must be refused in a line
that names its operator. The exit status is 1 if one is neither.
"""

import argparse
import collections
import json
import random
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from search_spaces import ir
from search_spaces.space import realize
from search_spaces.task import Task
from tuner.checking.arrays import GuardedArray
from tuner.checking.reference import expect, make_inputs
from tuner.errors import InputError
from tuner.graph.task_graph import Tensor, Workload
from tuner.schedules.spaces import SpaceOptions
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload

Arrays = Mapping[int, np.ndarray]
#: The inputs that decide a result's shape, by their names in the operators' schemas.
SIZE_INPUTS = {
    *("axes", "axis", "block_shape", "depth", "dft_length", "ends", "frame_length", "frame_step"),
    *("image_shape", "K", "output_shape", "pads", "ratio", "repeats", "roi", "scales", "shape"),
    *("size", "sizes", "split", "starts", "steps", "training_mode"),
}
SIZE_POSITIONS = {"ConstantOfShape": (0,), "Loop": (0, 1), "Range": (0, 1, 2)}


class Untunable(Exception):
    """The error for a task whose first trial fails."""


class FirstTrials:
    """A runner of workloads in this process. Each task is built once, as its first trial is."""

    def __init__(self) -> None:
        self._target = open_target(None, 1)
        self._kernels: dict[str, Callable[[Arrays], Arrays]] = {}

    def run(self, workload: Workload, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for each in workload.tasks:
            if each.record.workload_id not in self._kernels:
                self._kernels[each.record.workload_id] = self._checked(each.task, each.record.label)
        ids = {step: each.record.workload_id for each in workload.tasks for step in each.steps}
        arrays = dict(zip(workload.graph.inputs, inputs, strict=True))

        def read(tensor: Tensor) -> np.ndarray:
            whole = tensor.storage
            return (arrays[whole] if whole.data is None else whole.data).reshape(tensor.shape)

        for step in workload.graph.steps:
            results = self._kernels[ids[step]]({i: read(step.tensors[i]) for i in step.task.inputs})
            arrays |= {step.tensors[i].storage: result for i, result in results.items()}
        return [read(tensor) for tensor in workload.graph.outputs]

    def _checked(self, task: Task, label: str) -> Callable[[Arrays], Arrays]:
        target = self._target
        (selection,) = SpaceOptions.parse("auto", target, winograd=False).select([task], target)
        if not selection.chosen:
            raise Untunable(f"{label}: no space takes it: {list(selection.refused.values())[-1]}")
        space = next(iter(selection.chosen.values()))
        plain = {name: choices[0] for name, choices in space.parameters.items()}
        candidate, _ = realize(space, next(iter(space.first_guesses()), plain))
        program = candidate.program(task, target)
        functions = {"kernel": program.kernel, "prepare": program.prepare}
        module = target.build({name: func for name, func in functions.items() if func is not None})

        def blank(buffer: ir.Buffer) -> GuardedArray:
            return GuardedArray.holding(np.full(ir.shape_of(buffer), 77, ir.dtype_of(buffer)))

        def call(inputs: Arrays) -> Arrays:
            given = {i: GuardedArray.holding(array) for i, array in inputs.items()}
            prepared = [blank(buffer) for buffer in program.prepared]
            results = {i: blank(task.func.params[i]) for i in program.outputs}
            if prepared:
                arguments = [*(given[i] for i in program.prepare_inputs), *prepared]
                module["prepare"](*(each.tensor for each in arguments))
            arguments = [*(given[i] for i in program.kernel_inputs), *prepared, *results.values()]
            module["kernel"](*(each.tensor for each in arguments))
            if any(each.breach() for each in arguments):
                raise Untunable(f"{label}: it writes outside an array")
            return {i: result.array.copy() for i, result in results.items()}

        inputs, factor = make_inputs(task, seed=0), candidate.variant.error_factor
        if fault := expect(task, inputs).mismatch(call(inputs), error_factor=factor):
            raise Untunable(f"{label}: {fault}")
        return call


def node_tests() -> list[Any]:
    """Those that ONNX has not expanded into their function bodies."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases() if "_expanded" not in case.name]


def verdict(case: Any, runner: FirstTrials, folder: Path) -> tuple[str, str]:
    """One of right, refused, wrong and untunable, with the reason."""
    inputs, outputs = ([_array(value) for value in values] for values in case.data_sets[0])
    model, feed = _with_sizes_constant(case.model, inputs)
    onnx.save(model, path := folder / "model.onnx")
    try:
        workload = load_workload(path, dict(_open_sizes(model, feed)))
        found = runner.run(workload, [feed[tensor.name] for tensor in workload.graph.inputs])
    except InputError as error:
        reason = str(error).removeprefix(str(path))
        is_named = any(node.op_type in reason for node in model.graph.node)
        return "refused" if is_named and "is not valid" not in reason else "untunable", reason
    except Exception as error:
        return "untunable", f"{type(error).__name__}: {str(error).strip()[-300:]}"
    for position, (got, wanted) in enumerate(zip(found, outputs, strict=True)):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return "wrong", f"{got.dtype}{got.shape} for {wanted.dtype}{wanted.shape}"
        if "float" in str(got.dtype):
            # ONNX's own runner allows a bfloat16 this much.
            rtol = max(case.rtol, 2**-6) if got.dtype == "bfloat16" else case.rtol
            is_right = np.isclose(got.astype(float), wanted.astype(float), rtol, case.atol, True)
            if not is_right.all():
                precise = _in_float64(model, feed)[position].astype(float)
                is_right |= np.isclose(got.astype(float), precise, rtol, case.atol, True)
        else:
            is_right = got == wanted
        if not np.all(is_right):
            at = np.argmin(is_right)
            return "wrong", f"{got.flat[at]} for {wanted.flat[at]} at {at} of {got.size}"
    return "right", ""


def _in_float64(model: Any, feed: Mapping[str, Any]) -> Any:
    wide = {name: x.astype(float) if "float" in str(x.dtype) else x for name, x in feed.items()}
    return ReferenceEvaluator(model).run(None, wide)


def _array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _with_sizes_constant(original: Any, inputs: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    model = onnx.ModelProto.FromString(original.SerializeToString())
    feed = dict(zip((value.name for value in model.graph.input), inputs, strict=False))
    opsets = {each.domain: each.version for each in model.opset_import}
    for node in model.graph.node:
        formal = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain).inputs
        for position, (name, known_as) in enumerate(zip(node.input, formal, strict=False)):
            is_size = known_as.name in SIZE_INPUTS and "Attention" not in node.op_type
            if name in feed and (is_size or position in SIZE_POSITIONS.get(node.op_type, ())):
                model.graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
    return model, feed


def _open_sizes(model: Any, feed: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if value.name in feed and not dim.HasField("dim_value"):
                yield dim.dim_param or f"{value.name}.{axis}", feed[value.name].shape[axis]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", metavar="REGEX", default="", help="only the cases of such a name")
    parser.add_argument("--sample", type=int, metavar="N", help="only N cases, drawn with --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--results",
        type=Path,
        metavar="FILE",
        help="keeps the verdicts; a case that it has as right is not run again",
    )
    parser.add_argument("--refused", action="store_true", help="also print each refusal")
    options = parser.parse_args(arguments)
    cases = [case for case in node_tests() if re.search(options.k, case.name)]
    if options.sample:
        cases = random.Random(options.seed).sample(cases, min(options.sample, len(cases)))
    is_stored = options.results and options.results.exists()
    verdicts, runner = json.loads(options.results.read_text()) if is_stored else {}, FirstTrials()
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            if verdicts.get(case.name) == "right":
                continue
            verdicts[case.name], reason = kind, _ = verdict(case, runner, Path(folder))
            if kind != "right" and (kind != "refused" or options.refused):
                print(f"{kind} {case.name}: {' '.join(reason.split())}", flush=True)
            if options.results:
                options.results.write_text(json.dumps(verdicts))
    counts = collections.Counter(verdicts[case.name] for case in cases)
    kinds = ("right", "refused", "wrong", "untunable")
    print(f"{len(cases):,} cases: {', '.join(f'{counts[kind]:,} {kind}' for kind in kinds)}")
    return int(counts["wrong"] + counts["untunable"] > 0)


if __name__ == "__main__":
    sys.exit(main())
