"""`tuner sweep`."""

import sys
from dataclasses import astuple, fields
from pathlib import Path
from typing import Annotated

import typer

from tuner.cli import options
from tuner.display.figures import counted, whole
from tuner.display.tables import Column, TableLayout, printable, write_json, write_table
from tuner.sweeping.results import DesignResult, SweepResult


def sweep(
    workload: options.Workload,
    target: Annotated[str, typer.Option("--target", help="A preset or FILE.toml to start from.")],
    vary: Annotated[
        list[str],
        typer.Option("--vary", metavar="KEY=V1,V2", help="A key and its values. Repeatable."),
    ],
    time: Annotated[
        str | None, typer.Option("--time", help="Wall time for all designs, such as 10m.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option("--trials", help="Per task and design. Default: 12.")
    ] = None,
    designs: Annotated[
        int, typer.Option("--designs", help="The most to tune. Optuna picks from a larger grid.")
    ] = 32,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the plot and the designs.")
    ] = Path("sweep"),
    db: options.Db = None,
    seed: Annotated[int | None, typer.Option("--seed", help="Default: a random one.")] = None,
    dim: options.Dims = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Compare designs of an accelerator by their cycles, multipliers and on-chip memory."""
    dims = options.parse_dims(dim)
    from tuner.sweeping import sweeper
    from tuner.sweeping.grid import parse_vary

    result = sweeper.sweep(
        workload,
        target=target,
        vary=parse_vary(vary),
        time=time,
        trials=trials,
        designs=designs,
        db=db,
        seed=seed,
        dims=dims,
        output=output,
        progress=_announce,
    )
    if as_json:
        write_json(sys.stdout, [f.name for f in fields(DesignResult)], map(astuple, result.designs))
    else:
        write_table(sys.stdout, _layout(result), result.designs)
    plot = output / sweeper.PLOT
    typer.echo(
        printable(
            f"{len(result.front)} of {counted(len(result.designs), 'design')} on the Pareto front, "
            f"from a grid of {result.grid_size}. Their descriptions are in {output}"
            + (f", and the plot is {plot}." if result.front and plot.exists() else ".")
        ),
        err=as_json,
    )
    raise typer.Exit(0 if result.front else 1)


def _announce(design: DesignResult) -> None:
    outcome = design.error or f"{whole(design.cycles)} cycles"
    typer.echo(printable(f"{design.name}: {outcome}"), err=True)


def _layout(result: SweepResult) -> TableLayout:
    def kibibytes(design: DesignResult) -> str:
        return "" if design.on_chip_bytes is None else f"{design.on_chip_bytes / 1024:,g}"

    def note(design: DesignResult) -> str:
        return (
            f"runs the kernels of {design.kernels_of}" if design.kernels_of else design.error or ""
        )

    columns = (
        Column("", lambda design: str(result.designs.index(design) + 1), numeric=True),
        Column("design", lambda design: design.name),
        Column("multipliers", lambda design: whole(design.multipliers), numeric=True),
        Column("on-chip KiB", kibibytes, numeric=True),
        Column("cycles", lambda design: whole(design.cycles), numeric=True),
        Column("front", lambda design: "*" * design.on_front),
    )
    return TableLayout(columns, note=note)
