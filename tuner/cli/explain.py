"""`tuner explain`."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import typer

from tuner.cli import options
from tuner.display.figures import counted, figure
from tuner.display.tables import as_text, printable
from tuner.errors import InputError
from tuner.workloads.source import cut_at, identify

if TYPE_CHECKING:
    from search_spaces.space import SearchSpace


def explain(
    workload: options.Workload,
    target: options.Target = None,
    threads: options.Threads = None,
    space: options.Space = "auto",
    dim: options.Dims = None,
    outputs: options.Outputs = None,
) -> None:
    """Show a workload's tasks, the spaces that apply, and why the others do not."""
    dims = options.parse_dims(dim)
    workload = cut_at(workload, outputs)
    identify(workload, dims)
    if threads is not None and threads < 1:
        raise InputError(f"--threads is {threads}; give 1 or more")
    from tuner.graph.passes.context import PassContext
    from tuner.graph.passes.offload_layers import why_on_host
    from tuner.graph.passes.pipeline import rewritten
    from tuner.schedules.spaces import SpaceOptions
    from tuner.schedules.targets import open_target
    from tuner.system.machine import available_cores
    from tuner.workloads.loading import load_workload

    resolved = open_target(target, threads or available_cores())
    spaces = SpaceOptions.parse(space, resolved)
    loaded = load_workload(workload, dims, resolved)
    lines = [f"{loaded.source.name}: {counted(len(loaded.tasks), 'task')}", resolved.summary]
    for ranged in loaded.ranged:
        sizes = (", ".join(f"{k}={n}" for k, n in b.tuned.items()) for b in ranged.buckets)
        how = f"tuned at {'; '.join(sizes)}" if ranged.buckets else "runs as it is written"
        lines.append(f"{ranged.label}: {how}")
    with spaces.blaming_user_code():
        selections = spaces.select([each.task for each in loaded.tasks], resolved)
        for each, selection in zip(loaded.tasks, selections, strict=True):
            work = f"{figure(each.record.flops / 1e6)} MFLOP"
            lines += ["", f"{each.record.label} ({work}, {counted(len(each.steps), 'use')})"]
            lines += [f"  not {c.name}: {reason}" for c, reason in selection.refused.items()]
            for choice, chosen in selection.chosen.items():
                lines += _describe(choice.name, chosen)
    if loaded.operators is not None and resolved.accelerator is not None:
        context = PassContext(resolved)
        if reasons := why_on_host(rewritten(loaded.operators, context), context):
            lines += ["", "Left to the host:", *(f"  {reason}" for reason in reasons)]
    typer.echo("\n".join(map(printable, lines)))


def _describe(name: str, space: "SearchSpace") -> Iterator[str]:
    size = math.prod(map(len, space.parameters.values()))
    yield f"  {name}: up to {size:,} point{'s' * (size != 1)}"
    yield from (f"    {remark}" for remark in space.remarks())
    guess = next(iter(space.first_guesses()), {})
    free = {key: choices for key, choices in space.parameters.items() if len(choices) > 1}
    for key, choices in free.items():
        first = f"  (first: {as_text(guess[key])})" if key in guess else ""
        yield f"    {key:{max(map(len, free))}}  {_listed(choices)}{first}"


def _listed(choices: Sequence[object]) -> str:
    texts = [as_text(choice) for choice in choices]
    return ", ".join(texts if len(texts) <= 7 else [*texts[:5], "...", texts[-1]])
