"""The statements of a scheduled function, with the elements that each reads and writes."""

from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.errors import ReplayError
from search_spaces.ir import Buffer, Expr
from search_spaces.ranges.tasks import loads_with_conditions
from search_spaces.size_expressions import range_of
from search_spaces.stages import REDUCER_NODES
from search_spaces.variants.v2.indices import branches, identity_for, is_number


@dataclass(eq=False)
class BlockStatement:
    """A store, or a tensorized block, with the guards that have been found for it.

    An access is a buffer and its indices. Each guard is a `<` of the blocks' variables.
    """

    node: Any
    realize: Any
    written: tuple[Buffer, list[Expr]]
    reads: list[tuple[Buffer, list[Expr], list[Expr]]]
    accumulates: bool
    guards: list[Expr] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.analyzer = tvm.sym.Analyzer()
        for iterator in self.realize.block.iter_vars:
            self.analyzer.bind(iterator.var, iterator.dom)
        # A block inside another may use the variables of that one too.
        used = ir.variables_in([self.written[1], *(indices for _, indices, _ in self.reads)])
        self.iterators = {var for var in used if not ir.is_buffer(var) and range_of(var) is None}
        self.iterators |= {iterator.var for iterator in self.realize.block.iter_vars}


def read_statements(realize: Any) -> list[BlockStatement]:
    block = realize.block
    stores = [each for each in (block.init, block.body) if each is not None]
    if block.init is None and not block.match_buffers and ir.collect(block.body, s_tir.SBlock):
        return []
    if is_opaque(block):
        if block.init is not None or len(block.writes) != 1:
            raise ReplayError(f"block {block.name_hint} is more than one assignment")
        written, *read = ((r.source, [s.min for s in r.region]) for r in regions_of(block))
        reads: list[Any] = [(b, at, []) for b, at in read if not b.same_as(written[0])]
        return [BlockStatement(block.body, realize, written, reads, accumulates=True)]
    statements = []
    for store in stores:
        reads = [
            (load.source, list(load.indices), conditions)
            for load, conditions in loads_with_conditions(_unmasked(store))
            if not load.source.same_as(store.buffer)
        ]
        written, accumulates = (
            (store.buffer, list(store.indices)),
            store.buffer in ir.variables_in(store.value),
        )
        statements.append(BlockStatement(store, realize, written, reads, accumulates))
    return statements


def _unmasked(store: Any) -> Expr:
    """The stored value. A reduction's term loses its mask, since skipping it is as good."""
    value = store.value
    for reducer, node in REDUCER_NODES.items():
        if isinstance(value, node) and tvm_ffi.structural_equal(
            value.a, tirx.BufferLoad(store.buffer, store.indices)
        ):
            term = value.b
            while (arms := branches(term)) and is_number(
                arms[2], identity_for(reducer, term).value
            ):
                term = arms[1]
            return term
    return value


def is_opaque(block: Any) -> bool:
    """Whether it works on whole regions, as an intrinsic does, and not on one element."""
    parts = [each for each in (block.init, block.body) if each is not None]
    return bool(block.match_buffers) or not all(
        isinstance(part, tirx.BufferStore) and not ir.collect(part, tirx.Ramp) for part in parts
    )


def regions_of(block: Any) -> list[Any]:
    return [*block.writes, *block.reads]
