"""The 52 functions of TVM's `te_workload`, and each one as an ONNX model for the libraries.

The list is every size of all 13 families, and was fixed before any of it was timed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from tvm import tirx
from tvm.s_tir.meta_schedule.testing import te_workload

from search_spaces import ir

Array = np.ndarray
FAMILIES = {
    "C1D": "conv 1-D",
    "C2D": "conv 2-D",
    "C3D": "conv 3-D",
    "GMM": "matmul",
    "GRP": "grouped conv",
    "DIL": "dilated conv",
    "DEP": "depthwise conv",
    "T2D": "transposed conv",
    "CAP": "capsule conv",
    "NRM": "norm",
    "SFM": "softmax",
    "CBR": "conv, batch norm, relu",
    "TBG": "transposed batch matmul",
}
SIZES = 4


def function(family: str, number: int) -> Any:
    """All but the first parameter and the result are weights, except in the attention product."""
    func = te_workload.create_te_workload(family, number)
    names = {param: tirx.Var(f"p{i}", param.ty) for i, param in enumerate(func.params)}
    func = tirx.PrimFunc(list(names.values()), ir.substitute(func.body, names), attrs=func.attrs)
    constants = [] if family == "TBG" else list(range(1, len(func.params) - 1))
    return func.with_attr("layout_free_buffers", constants) if constants else func


@dataclass(frozen=True)
class Relayout:
    """A transposition between two reshapes, which NumPy or ONNX can apply."""

    before: Sequence[int]
    order: Sequence[int]
    after: Sequence[int]

    def __call__(self, array: Array) -> Array:
        moved = array.reshape(self.before).transpose(self.order)
        return np.ascontiguousarray(moved).reshape(self.after)

    @classmethod
    def of(
        cls, shape: Sequence[int], order: Sequence[int], after: Sequence[int] = ()
    ) -> "Relayout":
        return cls(shape, order, after or [shape[axis] for axis in order])


@dataclass
class LibraryForm:
    """A function as ONNX nodes, each of which reads the one before, with constants by name.

    `enter` takes the input to ONNX's own layout, and `leave` takes the result back.
    """

    nodes: list[tuple[str, list[Array], dict[str, Any]]]
    enter: Relayout | None = None
    leave: Relayout | None = None
    #: Nodes that make a second operand of the last node from the second input.
    second: list[tuple[str, list[Array], dict[str, Any]]] = field(default_factory=list)

    def model(self, inputs: Sequence[Array], *, own_layout: bool) -> tuple[bytes, dict[str, Array]]:
        """With `own_layout`, the caller moves the data. Otherwise the model does."""
        feeds = {f"x{i}": x for i, x in enumerate(inputs)}
        chain = list(self.nodes)
        if self.enter and self.leave and own_layout:
            feeds["x0"] = self.enter(inputs[0])
        elif self.enter and self.leave:
            chain = [*_moves(self.enter), *chain, *_moves(self.leave)]
        nodes, constants = [], []

        def emit(steps: Sequence[Any], value: str, last: Sequence[str] = ()) -> str:
            for step in steps:
                kind, arrays, attributes = step
                names = [f"c{len(constants) + i}" for i in range(len(arrays))]
                constants.extend(map(numpy_helper.from_array, arrays, names))
                operands = [value, *names, *(last if step is steps[-1] else ())]
                value = f"y{len(nodes)}"
                nodes.append(helper.make_node(kind, operands, [value], **attributes))
            return value

        result = emit(chain, "x0", [emit(self.second, "x1")] if self.second else [])
        declared = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
        graph = helper.make_graph(nodes, "operator", declared, outputs, constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        return model.SerializeToString(), feeds


def library_form(
    family: str, number: int, arrays: Sequence[Array], result: Sequence[int]
) -> LibraryForm:
    """`arrays` are the function's inputs and weights, and `result` is the shape of its result."""
    sizes = te_workload.CONFIGS[family][1][number]
    simple: dict[str, Callable[[], LibraryForm]] = {
        "GMM": lambda: LibraryForm([("MatMul", [arrays[1][0]], {})]),
        "NRM": lambda: LibraryForm([("ReduceL2", [], {"axes": [1, 2], "keepdims": 0})]),
        "SFM": lambda: LibraryForm([("Softmax", [], {"axis": 1})]),
        "TBG": lambda: LibraryForm(
            [("Transpose", [], {"perm": [0, 2, 1, 3]}), ("MatMul", [], {})],
            second=[("Transpose", [], {"perm": [0, 2, 3, 1]})],
        ),
    }
    if family in simple:
        return simple[family]()
    x, w = arrays[:2]
    rank = {"C1D": 1, "C3D": 3}.get(family, 2)
    given = sizes[rank + (3 if family == "DEP" else 4) :]
    stride, pad, dilation, groups = (*given, *(1, 0, 1, 1)[len(given) :])
    spatial = list(range(1, rank + 1))
    enter = Relayout.of(x.shape, [0, rank + 1, *spatial]) if family != "CAP" else None
    planes = [result[0], result[-1], *result[1 : rank + 1]]
    leave = Relayout.of(planes, [0, *range(2, rank + 2), 1])
    if family == "CAP":  # the rows of the capsules are a batch, and their columns more channels
        n, height, width, side, _, channels = x.shape
        enter = Relayout.of(x.shape, [0, 3, 4, 5, 1, 2], [n * side, side * channels, height, width])
        leave = Relayout.of([n, side, side, result[-1], *result[1:3]], [0, 4, 5, 1, 2, 3])
        w = w.transpose(3, 5, 2, 4, 0, 1).reshape(side * result[-1], side * channels, *w.shape[:2])
    elif family == "DEP":
        w, groups = w.transpose(3, 0, 1, 2), x.shape[-1]
    else:
        w = (
            w.transpose(2, 3, 0, 1)
            if family == "T2D"
            else w.transpose(rank + 1, rank, *range(rank))
        )
    attributes = {"strides": [stride] * rank, "pads": [pad] * 2 * rank, "group": groups}
    attributes["dilations"] = [dilation] * rank
    nodes = [
        ("ConvTranspose" if family == "T2D" else "Conv", [np.ascontiguousarray(w)], attributes)
    ]
    if family == "CBR":
        bias, offset, scale = arrays[2:]
        nodes[0][1].append(bias)
        nodes += [("Mul", [scale[:, None, None]], {}), ("Add", [offset[:, None, None]], {})]
        nodes.append(("Relu", [], {}))
    return LibraryForm(nodes, enter, leave)


def _moves(relayout: Relayout) -> list[tuple[str, list[Array], dict[str, Any]]]:
    before, after = (np.array(shape, np.int64) for shape in (relayout.before, relayout.after))
    move: tuple[str, list[Array], dict[str, Any]] = ("Transpose", [], {"perm": relayout.order})
    is_plain = len(before) == len(after) < 6
    return [move] if is_plain else [("Reshape", [before], {}), move, ("Reshape", [after], {})]
