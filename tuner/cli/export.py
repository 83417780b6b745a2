"""`tuner export`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from db.records import BASELINE_SPACE
from tuner.cli import options
from tuner.exporting.formats import FORMATS


def export(
    workload: options.Workload,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file to write, or for C the folder.")
    ],
    format: Annotated[
        str | None,
        typer.Option(
            "--format",
            help=f"{', '.join(FORMATS)}. Default: by the suffix, or c for an accelerator.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--name", metavar="SYMBOL", help="Names the exported functions.")
    ] = None,
    target: options.Target = None,
    device: options.Device = None,
    threads: options.Threads = None,
    dim: options.Dims = None,
    outputs: options.Outputs = None,
    db: options.Db = None,
    no_winograd: Annotated[
        bool, typer.Option("--no-winograd", help="Skip Winograd, which rounds differently.")
    ] = False,
    cc: Annotated[
        str | None, typer.Option("--cc", metavar="COMPILER", help="The C compiler that links.")
    ] = None,
    space: Annotated[
        str | None,
        typer.Option("--space", metavar="FILE.py:NAME", help="The file with your own intrinsics."),
    ] = None,
) -> None:
    """Write the best schedules as a library, C, a Python file or a trace, and check the result."""
    dims = options.parse_dims(dim)
    from tuner.exporting import exporter

    result = exporter.export(
        workload,
        output,
        format=format,
        name=name,
        target=target,
        device=device,
        threads=threads,
        dims=dims,
        outputs=outputs,
        db=db,
        winograd=not no_winograd,
        cc=cc,
        space=space,
    )
    if result.inferred:
        flags = ["--target", result.target, "--device", result.device]
        flags += ["--threads", str(result.threads)]
        typer.echo(f"Using the only results that fit: {shlex.join(flags)}")
    untuned = [task for task in result.tasks if task.trial is None]
    instead = "it has no record" if result.format == "metaschedule" else "the default is used"
    for task in untuned:
        typer.echo(f"No tuned schedule, so {instead}: {task.workload}")
    as_written = [t for t in result.tasks if t.trial and t.trial.record.space == BASELINE_SPACE]
    for task in as_written:
        typer.echo(f"No tuned schedule has beaten the untuned code, which is used: {task.workload}")
    untuned += as_written
    for note in result.notes:
        typer.echo(note)
    tuned = f"{len(result.tasks) - len(untuned)} of {len(result.tasks)} tasks tuned"
    verdict = "checked against the reference"
    if result.not_run:
        verdict = f"built but not run, because {result.not_run}"
    if result.runtime:
        verdict += (
            f"; {'its graph' if result.not_run else 'the model'} agrees with {result.runtime}"
        )
    elif result.not_compared:
        typer.echo(f"No independent reference could run, because {result.not_compared}.")
        verdict = verdict if result.not_run else "checked only against our own reading of the file"
    typer.echo(f"Wrote {result.path} ({result.format}, {tuned}): {verdict}.")
