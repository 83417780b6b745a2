"""Runs a TFLite file in LiteRT's reference kernels, whose 8-bit results are ours bit for bit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tuner.checking.error_bounds import Array
from tuner.checking.model.runtimes import RunModel, RuntimeTensor


def open_model(path: Path, names: Sequence[str]) -> RunModel:
    interpreter = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    # A file need not name its tensors, nor each differently.
    positions: dict[str, list[int]] = {}
    for each in interpreter.get_tensor_details():
        positions.setdefault(each["name"] or f"tensor{each['index']}", []).append(each["index"])
    wanted = {name: positions[name][0] for name in names if len(positions.get(name, ())) == 1}

    def run(inputs: Mapping[str, Array]) -> dict[str, RuntimeTensor]:
        given = list(zip(interpreter.get_input_details(), inputs.values(), strict=True))
        for details, values in given:
            interpreter.resize_tensor_input(details["index"], values.shape)
        interpreter.allocate_tensors()
        interpreter.reset_all_variables()
        for details, values in given:
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        return {name: RuntimeTensor(interpreter.get_tensor(i)) for name, i in wanted.items()}

    return run
