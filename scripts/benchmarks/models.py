"""Whole tuned models against the runtime that each came from."""

import argparse
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tuner
from benchmarks import implementations
from benchmarks.interleaved import open_processes, print_table, time_interleaved
from benchmarks.resnet import write_resnet18
from benchmarks.tuning import common_options, tune
from tuner.display.figures import figure, short_time

# Files in the test data's `models` folder, or in the folder given by --models, with their flags.
MODELS = {
    "resnet18.onnx": [],
    "yunet_n_320.onnx": [],
    "minilm.onnx": ["--dim", "batch_size=1", "--dim", "sequence_length=128"],
    "resnet8_int8.tflite": [],
    "kws_int8.tflite": [],
    "mobilenet_v2_int8.tflite": [],
}
RUNTIMES = {
    ".onnx": ("onnxruntime", implementations.onnxruntime_model),
    ".tflite": ("LiteRT with XNNPACK", implementations.litert_model),
}


def main(argv: Sequence[str]) -> None:
    parser = common_options("models", __doc__, time="10m")
    add_folder_option(parser)
    options = parser.parse_args(argv)
    paths = find_models(options)
    libraries = {
        (path, threads): tune(str(path), threads, options, MODELS[path.name]).library
        for path in paths
        for threads in options.threads
    }
    rows = [_compare(path, library, threads) for (path, threads), library in libraries.items()]
    titles = ["Model", "Threads", "Our time", "Runtime", "Its time", "Ratio", "Largest difference"]
    print_table(titles, rows)


def add_folder_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", type=Path, help="a folder with minilm.onnx")


def find_models(options: argparse.Namespace) -> list[Path]:
    """Returns the files of the chosen models, and says which of them are missing."""
    folders = [options.models, Path(os.environ.get("TUNER_TEST_DATA", "../shared")) / "models"]
    folders.append(options.cache)
    paths = []
    for name in (name for name in MODELS if any(word in name for word in options.only)):
        if name == "resnet18.onnx":
            write_resnet18(options.cache / name)
        found = [folder / name for folder in folders if folder and (folder / name).exists()]
        paths += [path.absolute() for path in found[:1]]
        if not found:
            print(f"{name} was not found, so it is left out.\n")
    return paths


def random_inputs(library: Path) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {each.name: _random(each.shape, each.dtype, rng) for each in tuner.load(library).inputs}


def largest_difference(first: Any, second: Any) -> float:
    """Compares the results of two calls, each of which is an array or a sequence of arrays."""
    arrays = (each if isinstance(each, tuple | list) else [each] for each in (first, second))
    pairs = zip(*arrays, strict=True)
    return max(np.abs(one.astype("float64") - other).max() for one, other in pairs)


def _compare(model: Path, library: Path, threads: int) -> list[str]:
    inputs = random_inputs(library)
    runtime, peer = RUNTIMES[model.suffix]
    setups = {
        "ours": partial(implementations.ours, library, inputs, {}),
        runtime: partial(peer, model, inputs, threads),
    }
    with open_processes(list(setups)) as processes:
        times, results = time_interleaved(processes, setups)
    difference = largest_difference(results["ours"], results[runtime])
    return [
        model.name,
        str(threads),
        short_time(times["ours"]),
        runtime,
        short_time(times[runtime]),
        figure(times[runtime] / times["ours"], "x"),
        f"{difference:.2g}",
    ]


def _random(shape: Sequence[int], dtype: str, rng: np.random.Generator) -> np.ndarray:
    if dtype == "float32":
        return rng.standard_normal(shape, "float32")
    if dtype == "int64":  # tokens, masks and token types, of which 0 and 1 are always valid
        return rng.integers(0, 2, shape)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
