"""A slice of a task's untuned code, from whose time that of the whole is estimated.

Untuned code may be a hundred times slower than a first guess, so running all of it would cost more
than the search does.
"""

from dataclasses import replace
from typing import Any

from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.program import Program, split_program
from search_spaces.task import Task

#: A slice makes about this many stores, which takes a millisecond or two.
_STORES = 2**20


def is_worth_slicing(task: Task) -> bool:
    return ir.count_stores(task.func.body) > 2 * _STORES


def slice_of(task: Task) -> tuple[Program, float]:
    """The untuned program with its outer loops cut short, and the share of the work left."""
    program = split_program(task, task.func)
    whole = ir.count_stores(program.kernel.body)
    body = _shortened(program.kernel.body, _STORES / whole)
    return replace(program, kernel=program.kernel.with_body(body)), ir.count_stores(body) / whole


def _shortened(statement: Any, share: float) -> Any:
    if share >= 1:
        return statement
    if isinstance(statement, tirx.SeqStmt):
        return ir.sequence([_shortened(each, share) for each in statement.seq])
    if isinstance(statement, s_tir.SBlockRealize):
        block = ir.replace_block(statement.block, body=_shortened(statement.block.body, share))
        return s_tir.SBlockRealize(statement.iter_values, statement.predicate, block)
    if not isinstance(statement, tirx.For) or not isinstance(statement.extent, tirx.IntImm):
        return statement
    extent, dtype = int(statement.extent), ir.dtype_of(statement.extent)
    kept = min(max(round(extent * share), 1), extent)
    return ir.replace_loop(
        statement,
        # The middle is typical where the ends are not: in a padded image, or a triangle.
        min=statement.min + (extent - kept) // 2,
        extent=tirx.const(kept, dtype),
        body=_shortened(statement.body, share * extent if kept == 1 else 1),
    )
