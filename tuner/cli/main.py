"""The `tuner` command, and how its faults become one line and an exit status."""

import errno
import logging
import os
import signal
import sys
from importlib import metadata
from typing import Annotated

import typer

from db.errors import DatabaseError
from tuner.cli import db, explain, export, lint, report, serve, sweep, tune
from tuner.display.tables import printable
from tuner.errors import InputError, TunerError
from tuner.system.lean_import import shorten_imports

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(tune.tune)
app.command()(export.export)
app.command()(explain.explain)
app.command()(sweep.sweep)
app.command()(lint.lint)
app.command()(report.report)
app.command()(serve.serve)
app.add_typer(db.app, name="db")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Tunes tensor programs with TVM: fast kernels, found in seconds, and checked."""
    if version:
        typer.echo(metadata.version("schedule-tuner"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    shorten_imports()
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    sys.exit(_run(sys.argv[1:]))


def _run(arguments: list[str]) -> int:
    try:
        status = app(arguments, prog_name="tuner", standalone_mode=False) or 0
        sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except TunerError as error:
        return _fail(str(error), 2 if isinstance(error, InputError | DatabaseError) else 1)
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", "tuner")
        message = error.format_message()
        return _fail(message if "\n" in message else f"{message} See `{command} --help`.", 2)
    except BrokenPipeError:  # the reader has left, as `head` does
        _drop_output()
        return 0
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:
            _drop_output()
        place = f"{error.filename}: " if error.filename else ""
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "; free some space where the output or TMPDIR is" * is_full
        return _fail(f"{place}{error.strerror or error}{fix}", 2)
    if status == 130:
        kept = " Finished trials are stored; the same command goes on."
        print("Interrupted." + kept * (arguments[:1] == ["tune"]), file=sys.stderr)
    return status


def _drop_output() -> None:
    """Python would otherwise try to write what is left, and complain again, when it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _fail(message: str, status: int) -> int:
    from db.location import hide_passwords

    lines = f"tuner: {hide_passwords(message)}".splitlines()
    print("\n".join(map(printable, lines)), file=sys.stderr)
    return status
