"""Whole tuned models against the runtime that each came from."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import tuner
from benchmarks import contestants
from benchmarks.contest import open_lanes, print_table, race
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
    ".onnx": ("onnxruntime", contestants.onnxruntime_model),
    ".tflite": ("LiteRT with XNNPACK", contestants.litert_model),
}


def main(argv: Sequence[str]) -> None:
    parser = common_options("models", __doc__, time="10m")
    parser.add_argument("--models", type=Path, help="a folder with minilm.onnx")
    options = parser.parse_args(argv)
    folders = [options.models, Path(os.environ.get("TUNER_TEST_DATA", "../shared")) / "models"]
    folders.append(options.cache)
    write_resnet18(options.cache / "resnet18.onnx")
    paths = []
    for name in (name for name in MODELS if any(word in name for word in options.only)):
        found = [folder / name for folder in folders if folder and (folder / name).exists()]
        paths += found[:1]
        if not found:
            print(f"{name} was not found, so it is left out.\n")
    libraries = {
        (path, threads): tune(str(path), threads, options, MODELS[path.name]).library
        for path in paths
        for threads in options.threads
    }
    rows = [_race(path, library, threads) for (path, threads), library in libraries.items()]
    titles = ["Model", "Threads", "Our time", "Runtime", "Its time", "Ratio", "Largest difference"]
    print_table(titles, rows)


def _race(model: Path, library: Path, threads: int) -> list[str]:
    rng = np.random.default_rng(0)
    inputs = {
        each.name: _random(each.shape, each.dtype, rng) for each in tuner.load(library).inputs
    }
    runtime, peer = RUNTIMES[model.suffix]
    setups = {
        "ours": partial(contestants.ours, library, inputs, {}),
        runtime: partial(peer, model, inputs, threads),
    }
    with open_lanes(list(setups)) as lanes:
        times, results = race(lanes, setups)
    ours = results["ours"] if isinstance(results["ours"], tuple) else [results["ours"]]
    pairs = zip(ours, results[runtime], strict=True)
    difference = max(np.abs(one.astype("float64") - other).max() for one, other in pairs)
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
