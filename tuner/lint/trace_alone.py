"""Lints a trace from its text, when the module beside it is the one that the trace has produced.

That pair is what TVM prints after scheduling. The trace cannot be replayed on it, so only faults
that show without the loops are found.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tvm import s_tir, tirx

from search_spaces import ir
from tuner.lint.findings import LOST_WORK, PLACE_FIRST, Finding, listed

_MOVES = ("compute_at", "reverse_compute_at")
_SHAPING = ("split", "fuse", "reorder", "parallel", "vectorize", "unroll", "bind", "annotate")


def is_scheduled(module: Any) -> bool:
    """Whether a loop is marked, split or fused, or shared by blocks, as no plain operator's is."""
    bodies = [func.body for func in module.functions.values() if isinstance(func, tirx.PrimFunc)]
    indices = [i for each in ir.collect(bodies, s_tir.SBlockRealize) for i in each.iter_values]
    return any(not isinstance(index, tirx.Var | tirx.IntImm) for index in indices) or any(
        loop.kind != tirx.ForKind.SERIAL or isinstance(loop.body, tirx.SeqStmt)
        for loop in ir.collect(bodies, tirx.For)
    )


@dataclass(eq=False)
class _TracedBlock:
    """A block that the trace names, and the lines and methods of the steps that shaped its loops.

    Once it `is_placed`, some of its loops are another block's, and the text does not say which.
    """

    name: str
    steps: list[tuple[int, str]] = field(default_factory=list)
    is_placed: bool = False


def find_in_text(source: str, first_line: int) -> Iterator[Finding]:
    """Follows the statements of the function that starts at that line, in order."""
    blocks: dict[str, _TracedBlock] = {}  # by variable, and by quoted name
    owners: dict[str, _TracedBlock] = {}  # by a loop's variable

    def block_of(node: ast.expr) -> _TracedBlock:
        return blocks.setdefault(ast.unparse(node), _TracedBlock(ast.unparse(node).strip("'")))

    for line, method, arguments, results in _calls(source, first_line):
        names = [each.id for a in arguments for each in ast.walk(a) if isinstance(each, ast.Name)]
        owner = next((owners[name] for name in names if name in owners), None)
        for name in results:
            blocks.pop(name, None), owners.pop(name, None)
        if method == "get_sblock":
            blocks |= dict.fromkeys(results, block_of(arguments[0]))
        elif method == "get_loops":
            owners |= dict.fromkeys(results, block_of(arguments[0]))
        elif method in _SHAPING and owner:
            owner.steps.append((line, method))
            owners |= dict.fromkeys(results, owner)
        elif method in _MOVES:
            block = block_of(arguments[0])
            if block.steps and not block.is_placed:
                lost = f"rebuilds the loops of {block.name} and throws away {listed(block.steps)}"
                yield Finding(line, LOST_WORK, f"{method} {lost}", (PLACE_FIRST,))
            block.is_placed = True


def _calls(source: str, first_line: int) -> Iterator[tuple[int, str, list[ast.expr], list[str]]]:
    """Each statement that calls a method: its line, the method, the arguments and the results."""
    for function in ast.parse(source).body:
        if not isinstance(function, ast.FunctionDef) or function.lineno != first_line:
            continue
        for statement in function.body:
            call = getattr(statement, "value", None)
            if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute):
                first = [k.value for k in call.keywords if k.arg in ("block", "name")]
                arguments = [*call.args, *first, *(keyword.value for keyword in call.keywords)]
                targets = [n for t in getattr(statement, "targets", ()) for n in ast.walk(t)]
                results = [each.id for each in targets if isinstance(each, ast.Name)]
                if arguments:
                    yield statement.lineno, call.func.attr, arguments, results
