"""`tuner report`."""

from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.cli.db import AnyWorkload
from tuner.display.figures import counted


def report(
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    workload: AnyWorkload = None,
    db: options.Db = None,
    target: options.Target = None,
    device: Annotated[str | None, typer.Option("--device", help="Only this device.")] = None,
    threads: options.Threads = None,
    dim: options.Dims = None,
) -> None:
    """Write one HTML file that shows how tuning went. It needs no network."""
    dims = options.parse_dims(dim)
    from tuner.report.writer import write_report

    tasks, trials = write_report(
        output, workload, db=db, target=target, device=device, threads=threads, dims=dims
    )
    typer.echo(f"Wrote {output}: {counted(tasks, 'task')}, {counted(trials, 'trial')}.")
