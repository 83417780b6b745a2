"""ResNet-50 and MiniLM through `torch.compile`, with our back end and with its default one.

It needs the `torch` extra and `transformers`. The weights are random, so nothing is downloaded.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.implementations import Call
from benchmarks.interleaved import open_processes, print_table, time_interleaved
from benchmarks.tuning import common_options, stem_of
from tuner.display.figures import figure, short_time

NAMES = ("resnet50", "minilm")


def main(argv: Sequence[str]) -> None:
    parser = common_options("pytorch", __doc__, time="3m")
    parser.add_argument("--untuned", action="store_true", help="use guesses, for a short run")
    parser.add_argument("--no-freezing", action="store_true", help="leave that column out")
    options = parser.parse_args(argv)
    peers = ["default", *["freezing"] * (not options.no_freezing)]
    rows = []
    for name in (name for name in NAMES if any(word in name for word in options.only)):
        for threads in options.threads:
            stem = stem_of(f"pytorch {name} {threads} {options.time}", options.cache)
            ours = {"time": options.time, "db": stem.with_suffix(".db"), "untuned": options.untuned}
            setups = {
                backend: partial(_compiled, name, threads, backend, ours)
                for backend in ("tuner", *peers)
            }
            with open_processes(list(setups)) as processes:
                times, results = time_interleaved(processes, setups)
            difference = np.abs(results["tuner"] - results["default"]).max()
            ratios = [figure(times[peer] / times["tuner"], "x") for peer in peers]
            relative = f"{difference / np.abs(results['default']).max():.1g}"
            rows.append([name, str(threads), *map(short_time, times.values()), *ratios, relative])
    titles = ["Model", "Threads", "Our time", *(f"Inductor, {peer}" for peer in peers)]
    print_table([*titles, *(f"Ratio to {peer}" for peer in peers), "Relative difference"], rows)


def _compiled(name: str, threads: int, backend: str, options: Mapping[str, Any]) -> Call:
    """`freezing` is the default back end when it may pack weights, as ours does."""
    import torch
    import torch._inductor.config
    import transformers

    from tuner.compiling.backend import backend as ours

    torch.manual_seed(0)
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch._inductor.config.compile_threads = 1  # this process may have no children of that kind
    if name == "resnet50":
        model = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
        inputs = [torch.randn(1, 3, 224, 224)]
    else:
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        model = transformers.BertModel(transformers.BertConfig(**sizes))
        inputs = [torch.randint(30000, (1, 128)), torch.ones(1, 128, dtype=torch.int64)]
    if backend == "tuner":
        compiled = torch.compile(model.eval(), backend=ours, options=dict(options))
    else:
        compiled = torch.compile(model.eval(), options={"freezing": backend == "freezing"})
    return lambda: compiled(*inputs)[0].numpy()
