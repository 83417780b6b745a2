"""What the linter says: each fault in the user's own terms, with lines and loop nests."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from search_spaces.order.hazards import (
    UnderVector,
    WrongStrides,
    find_under_vector,
    find_wrong_strides,
)
from search_spaces.order.lost_work import LostWork, find_lost_work
from search_spaces.order.replay import BlockNest, TraceStep, extent_of, replay
from tuner.lint.recording import Recording

LOST_WORK, FAILS = "lost-work", "fails"
#: Not a fault, but a note that the trace could only be read, and not replayed.
SCHEDULED = "already-scheduled"
PLACE_FIRST = "Place the block first, then get its loops again and shape those."
_KINDS = {
    tirx.ForKind.PARALLEL: "parallel",
    tirx.ForKind.VECTORIZED: "vectorized",
    tirx.ForKind.UNROLLED: "unrolled",
    tirx.ForKind.THREAD_BINDING: "bound",
}


@dataclass(frozen=True)
class Finding:
    """One fault at a line of the user's file. `details` are lines to print below the message."""

    line: int
    rule: str
    message: str
    details: tuple[str, ...] = ()


def find_faults(recording: Recording, source: list[str]) -> list[Finding]:
    """`source` has the lines of the file."""
    steps, lines = replay(recording.module, recording.trace), recording.lines
    findings = [
        *(_lost_work(found, lines, source) for found in find_lost_work(steps)),
        *(_under_vector(found, lines) for found in find_under_vector(steps)),
        *(_wrong_strides(found, lines) for found in find_wrong_strides(steps)),
    ]
    return sorted(dict.fromkeys(findings), key=lambda finding: finding.line)


def show_nest(nest: BlockNest | None) -> str:
    """Such as `i:4 (parallel), j:16`."""
    return ", ".join(_show_loops(nest)) if nest and nest.loops else "no loops"


def method_of(step: TraceStep) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", step.kind).lower()


def listed(steps: Sequence[tuple[int, str]]) -> str:
    """From lines and methods, such as `the split on line 3 and the reorder on line 4`."""
    *most, last = (f"the {method} on line {line}" for line, method in steps)
    return f"{', '.join(most)} and {last}" if most else last


def _show_loops(nest: BlockNest) -> Iterator[str]:
    for loop in nest.loops:
        marks = [_KINDS[loop.kind]] if loop.kind in _KINDS else []
        marks += sorted(map(str, loop.annotations))
        text = f"{loop.loop_var.name}:{extent_of(loop) or loop.extent}"
        yield f"{text} ({' '.join(marks)})" if marks else text


def _lost_work(found: LostWork, lines: tuple[int, ...], source: list[str]) -> Finding:
    move, block = found.move, found.block
    lost = list(dict.fromkeys((lines[step.position], method_of(step)) for step in found.lost))
    return Finding(
        lines[move.position],
        LOST_WORK,
        f"{method_of(move)} rebuilds the loops of {block[1]} and throws away {listed(lost)}",
        (
            *(f"{line:>4} | {source[line - 1].strip()}" for line in dict(lost)),
            f"loops before: {show_nest(move.before.nest_of(move.inputs[0])[1])}",
            f"loops after:  {show_nest(move.after.nest_named(block))}",
            PLACE_FIRST,
        ),
    )


def _under_vector(found: UnderVector, lines: tuple[int, ...]) -> Finding:
    marked = f"line {lines[found.vectorize.position]}" if found.vectorize else "the module"
    state = max(filter(None, (found.move, found.vectorize)), key=lambda step: step.position).after
    return Finding(
        lines[found.move.position],
        "under-vector",
        f"{method_of(found.move)} places {found.block[1]} under a loop that {marked} vectorizes, "
        "which TVM can build into a wrong result",
        (
            f"loops: {show_nest(state.nest_named(found.block))}",
            "Place the block at a loop further out, and vectorize each block's own inner loop.",
        ),
    )


def _wrong_strides(found: WrongStrides, lines: tuple[int, ...]) -> Finding:
    assumed = ", ".join("any" if stride is None else str(stride) for stride in found.assumed)
    how = "fixes its strides at" if found.declared else "declares no strides, which means"
    return Finding(
        lines[found.tensorize.position],
        "strides",
        f"operand {found.operand} of the intrinsic {found.tensorize.instruction.attrs[0]} {how} "
        f"[{assumed}], but the tile of {found.buffer} has {list(found.actual)}",
        (
            "In the implementation, give match_buffer symbolic strides (s = T.int32(), then "
            "strides=[s, 1]) and offset_factor=1, and pass s to the code.",
        ),
    )
