"""Finds the operators of a graph that cannot be read, and cuts the graph around them."""

import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx.passes.split_module import split_module

from tuner.compiling.modules import traced
from tuner.errors import InputError
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.torch.reader import read_program

#: From a part, its arguments and which of those are weights, to a function like the part.
CompilePart = Callable[[Any, Sequence[Any], Sequence[bool]], Callable[..., Any]]
_PRODUCTS = ("conv", "linear", "mm", "matmul", "einsum", "attention", "lstm", "gru", "rnn")


def unreadable_operators(graph: Any) -> set[Any]:
    """The nodes of a functional ATen graph that cannot be read, each kind being tried alone."""
    kinds: dict[Hashable, list[Any]] = {}
    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem and _gives(node):
            kinds.setdefault(_kind(node), []).append(node)
    firsts = _unreadable([nodes[0] for nodes in kinds.values()])
    return {node for nodes in kinds.values() if nodes[0] in firsts for node in nodes}


def split_around(graph: Any, unreadable: Collection[Any], compile_part: CompilePart) -> Any:
    """The graph as a chain of parts. Those with a product in them are compiled at first use."""
    nodes = [node for node in graph.graph.nodes if node.op not in ("placeholder", "get_attr")]
    runs = [list(run) for _, run in itertools.groupby(nodes, lambda n: _is_left(n, unreadable))]
    numbers = {node: number for number, run in enumerate(runs) for node in run}
    graph.graph.set_codegen(torch.fx.graph.CodeGen())
    chain = split_module(graph, graph, lambda node: numbers.get(node, 0), keep_original_order=True)
    for call in chain.graph.find_nodes(op="call_module"):
        run = runs[int(call.target.rpartition("_")[2])]
        if not _is_left(run[0], unreadable) and any(map(_is_product, run)):
            is_weight = [arg.op == "get_attr" for arg in call.args]
            setattr(chain, call.target, _Part(getattr(chain, call.target), is_weight, compile_part))
    return chain


class _Part(torch.nn.Module):
    """A part of a graph, which is compiled for the arguments of its first call."""

    def __init__(self, part: Any, is_weight: Sequence[bool], compile_part: CompilePart) -> None:
        super().__init__()
        self._compile_part, self._is_weight = compile_part, is_weight
        self._compiled: dict[Hashable, Callable[..., Any]] = {}
        self._eager = part

    def forward(self, *args: Any) -> Any:
        # After an operator such as `nonzero`, shapes depend on the data.
        key = tuple(getattr(arg, "shape", arg) for arg in args)
        if not self._compiled:
            self._compiled[key] = self._compile_part(self._eager, args, self._is_weight)
        return self._compiled.get(key, self._eager)(*args)


def _is_left(node: Any, unreadable: Collection[Any]) -> bool:
    """An unreadable operator's results are taken apart beside it."""
    return node in unreadable or (node.target is operator.getitem and node.args[0] in unreadable)


def _is_product(node: Any) -> bool:
    return any(word in str(node.target) for word in _PRODUCTS)


def _gives(node: Any) -> bool:
    """Whether it has a result, unlike an assertion."""
    return node.meta.get("val") is not None or node.target is torch.ops.aten.copy_.default


def _kind(node: Any) -> Hashable:
    """All that may decide whether a node is read, which leaves out sizes and numbers."""

    def trait(arg: Any) -> Any:
        if isinstance(arg, torch.fx.Node):
            return arg.op == "get_attr", getattr(arg.meta.get("val"), "dtype", None)
        return None if type(arg) in (int, float) else arg

    return node.target, str(torch.fx.node.map_aggregate((node.args, node.kwargs), trait))


def _unreadable(nodes: Sequence[Any]) -> list[Any]:
    """By halving, since one try takes about a second however many nodes it has."""
    if not nodes or _are_read(nodes):
        return []
    half = len(nodes) // 2
    return [*_unreadable(nodes[:half]), *_unreadable(nodes[half:])] if half else list(nodes)


def _are_read(nodes: Sequence[Any]) -> bool:
    """Side by side, each with the graph's weights and with inputs of its own."""
    graph, root, inputs = torch.fx.Graph(), torch.nn.Module(), []

    def operand(source: Any) -> Any:
        name = f"operand{len(graph.nodes)}"
        if source.op == "get_attr":
            weight = operator.attrgetter(source.target)(source.graph.owning_module)
            root.register_buffer(name, weight.detach())
            return graph.get_attr(name)
        stand_in = source.meta["val"]
        inputs.append(torch.zeros(tuple(map(int, stand_in.shape)), dtype=stand_in.dtype))
        return graph.placeholder(name)

    try:
        # The last one computes, for a graph that only reshapes is refused.
        inputs.append(torch.zeros(1))
        computing = graph.call_function(torch.exp, (graph.placeholder("x"),))
        graph.output([*(graph.node_copy(node, operand) for node in nodes), computing])
        read_program(traced(torch.fx.GraphModule(root, graph), inputs), WorkloadFile(Path("part")))
    except (InputError, AttributeError, KeyError, TypeError, RuntimeError):
        return False  # all but the first are for an operand that is no tensor of a known size
    return True
