"""Options that several commands share."""

from typing import Annotated

import typer

from tuner.errors import InputError
from tuner.workloads.dims import sizes_of

WORKLOAD_HELP = "An op spec such as matmul:m=128,n=768,k=768, FILE.py[:NAME] or a model file."
DEVICE_HELP = "Where kernels are timed: local, sim, rpc://HOST:PORT or tracker://HOST:PORT/KEY."

Workload = Annotated[str, typer.Argument(metavar="WORKLOAD", help=WORKLOAD_HELP)]
Db = Annotated[
    str | None,
    typer.Option("--db", help="A SQLite file or a database URL. Default: $TUNER_DB or tuner.db."),
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target", help="host, an LLVM CPU name, TVM target JSON, a preset or FILE.toml."
    ),
]
Device = Annotated[str | None, typer.Option("--device", help=DEVICE_HELP)]
Threads = Annotated[int | None, typer.Option("--threads", help="Threads that a kernel uses.")]
Space = Annotated[
    str,
    typer.Option("--space", help="auto, a space's name such as metaschedule, or FILE.py:NAME."),
]
Compiler = Annotated[
    str | None, typer.Option("--cc", metavar="COMPILER", help="The C compiler that links.")
]
NoWinograd = Annotated[
    bool, typer.Option("--no-winograd", help="Skip Winograd, which rounds differently.")
]
Dims = Annotated[
    list[str] | None,
    typer.Option(
        "--dim", metavar="NAME=N", help="A symbolic size, or its range LOW..HIGH. Repeatable."
    ),
]
Outputs = Annotated[
    str | None,
    typer.Option("--outputs", metavar="NAME,NAME", help="Cut a model at these tensors."),
]


def parse_dims(assignments: list[str] | None) -> dict[str, int]:
    dims: dict[str, str] = {}
    for assignment in assignments or []:
        name, _, value = (part.strip() for part in assignment.rpartition("="))
        if not name or not value:
            raise InputError(
                f"--dim {assignment!r} is not a name and a size; write --dim batch=1 or seq=1..512"
            )
        if dims.setdefault(name, value) != value:
            raise InputError(f"--dim gives {name} two values; keep one of them")
    return sizes_of(dims)
