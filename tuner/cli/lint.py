"""`tuner lint`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tuner.display.figures import counted
from tuner.display.tables import printable
from tuner.errors import InputError

if TYPE_CHECKING:
    from tuner.lint.findings import Finding
    from tuner.lint.linter import ScheduleFile


def lint(
    file: Annotated[
        str,
        typer.Argument(metavar="FILE.py[:NAME]", help="Holds a module and apply_trace(sch)."),
    ],
    fix: Annotated[
        bool, typer.Option("--fix", help="Write the steps in the right order, and check them.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file that --fix writes.")
    ] = None,
) -> None:
    """Find the steps of a TVM schedule that a later one throws away, and repair their order."""
    if fix != (output is not None):
        raise InputError("--fix and -o go together; write --fix -o fixed.py")
    from tuner.system.workers import prewarm

    prewarm()
    from tuner.lint import linter
    from tuner.lint.findings import SCHEDULED
    from tuner.lint.recording import NoSchedule

    source = linter.ScheduleFile.parse(file)
    if output is not None:
        linter.check_destination(source, output)
    try:
        findings = linter.lint(source)
    except NoSchedule:
        if output is None:
            raise
        linter.convert(source, output)
        _say(f"Wrote {output} in today's spelling. It has no apply_trace to repair or check.")
        return
    for finding in findings:
        _say(f"{source.path}:{finding.line}: {finding.rule}: {finding.message}")
        for detail in finding.details:
            _say(f"    {detail}")
    faults = [finding for finding in findings if finding.rule != SCHEDULED]
    _say(f"{counted(len(faults), 'fault')} in {source.path}.")
    if output is not None and faults != findings:
        _say("Nothing was written, since a repair needs the module before scheduling.")
        raise typer.Exit(1)
    if faults if output is None else _fix(source, findings, output):
        raise typer.Exit(1)


def _fix(source: "ScheduleFile", findings: "list[Finding]", output: Path) -> "list[Finding]":
    """Returns the faults that remain."""
    from tuner.lint import linter
    from tuner.lint.findings import FAILS, LOST_WORK

    fix = linter.plan_fix(source)
    repaired = fix.repaired.keys() - fix.refused.keys()
    left = [f for f in findings if f.rule != LOST_WORK or f.line not in repaired]
    for finding in left:
        reason = "the order of the steps is not the cause"
        if finding.rule == FAILS:
            reason = "mend it by hand, as it may use a loop that was thrown away"
        if finding.rule == LOST_WORK:
            reason = fix.refused.get(finding.line, "its steps depend on each other")
        _say(f"Cannot repair line {finding.line} ({finding.rule}): {reason}.")
    if findings and not repaired:
        _say("Nothing was written.")
        return left
    caveats = linter.write_checked(source, fix.text, output)
    for line in sorted(repaired):
        _say(f"Repaired line {line}, which places {fix.repaired[line]}")
    how = f", with {' and '.join(caveats)}" if caveats else ""
    _say(f"Wrote {output}: checked against the unscheduled module{how}.")
    return left


def _say(line: str) -> None:
    typer.echo(printable(line))
