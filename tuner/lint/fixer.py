"""Writes a user's file again, with each schedule function's steps in an order that holds."""

import ast
import json
from dataclasses import dataclass
from pathlib import Path

from search_spaces.errors import tvm_reason
from search_spaces.order.lost_work import find_lost_work
from search_spaces.order.repair import repair
from search_spaces.order.replay import replay
from search_spaces.traces import dump_trace
from tuner.errors import ScheduleError
from tuner.lint.findings import show_nest
from tuner.lint.recording import Recording, record_file
from tuner.schedules.printing.names import AuthorNames
from tuner.schedules.printing.readable_trace import ReadableTrace
from tuner.workloads.older_spelling import respell
from tuner.workloads.user_code import read_source


@dataclass(frozen=True)
class Fix:
    """The repaired text of a file, and what became of each faulty move.

    By the line of the move, `repaired` has the loops that its block now has, and `refused` says why
    it was not repaired.
    """

    text: str
    repaired: dict[int, str]
    refused: dict[int, str]


class _NamesAsWritten(AuthorNames):
    """A table of names that changes none, for a trace that already uses its author's."""

    def __init__(self) -> None:
        self._names = {}


def fix_file(path: Path, member: str | None) -> Fix:
    """Everything outside the repaired functions stays, in today's spelling."""
    text = read_source(path).text
    lines = text.split("\n")
    repaired: dict[int, str] = {}
    refused: dict[int, str] = {}
    bodies: dict[tuple[int, int], list[str]] = {}
    for recording in record_file(path, member):
        moves = list(find_lost_work(replay(recording.module, recording.trace)))
        if not moves:
            continue
        line_of = recording.lines
        try:
            if recording.failure:
                raise ScheduleError(f"line {recording.failure[0]} fails, so the rest is unknown")
            result = repair(recording.module, recording.trace)
            if result.repaired:
                span = _span(text, recording)
                bodies[span] = _function(recording, result.trace)
        except ScheduleError as error:
            refused |= {line_of[found.move.position]: str(error) for found in moves}
            continue
        for move, obstacle in result.refused.items():
            refused[line_of[move]] = f"line {line_of[obstacle.position]} {obstacle}"
        final = replay(recording.module, result.trace)[-1].after
        for found in moves:
            if found.move.position in result.repaired:
                function, name = found.block
                nest = final.nest_named(found.block) or final.nest_named(
                    (function, f"{name}_update")
                )
                shown = f", whose loops are now {show_nest(nest)}" if nest else ""
                repaired[line_of[found.move.position]] = name + shown
    for (first, last), body in sorted(bodies.items(), reverse=True):
        lines[first - 1 : last] = body
    return Fix(respell("\n".join(lines)).standalone(), repaired, refused)


def _span(text: str, recording: Recording) -> tuple[int, int]:
    start = getattr(getattr(recording.function, "__code__", None), "co_firstlineno", None)
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef) and node.lineno == start:
            return node.lineno, node.end_lineno or node.lineno
    raise ScheduleError("the schedule is not a plain function at the top level of this file")


def _function(recording: Recording, trace: object) -> list[str]:
    try:
        document = json.loads(dump_trace(trace))
    except Exception as error:
        raise ScheduleError(f"a step cannot be printed: {tvm_reason(error)}") from None
    lookups = [step for step in document["steps"] if step[0] == "GetSBlock"]
    changed = replay(recording.module, trace)
    names = {
        name
        for name, func in changed[0].before.functions.items()
        if not func.same_as(changed[-1].after.functions[name])
    }
    if len(names) != 1:
        raise ScheduleError("the schedule works on several functions; give each its own file")
    (name,) = names
    for step in lookups:
        step[2][1] = "main"
    body = ReadableTrace(recording.module[name], json.dumps(document), _NamesAsWritten()).lines()
    if len(recording.module.functions) > 1:
        body.insert(0, f"sch.work_on({name!r})")
    heading = f"def {recording.function.__name__}(sch: s_tir.Schedule) -> None:"
    return [heading, *(f"    {line}" for line in body)]
