"""Runs a .pt2 file as it is written, one operator at a time, in PyTorch itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, TensorArgument

from tuner.checking.error_bounds import Array
from tuner.checking.model.runtimes import RunModel, RuntimeTensor
from tuner.system.pytorch import load_program, output_names, to_numpy, to_torch


def open_model(path: Path, names: Sequence[str]) -> RunModel:
    program = load_program(path)
    stored, wanted = {**program.state_dict, **program.constants}, set(names)

    def argument(spec: Any, inputs: Mapping[str, Array]) -> Any:
        if spec.kind != InputKind.USER_INPUT:
            return stored[spec.target]
        if isinstance(spec.arg, TensorArgument):
            return to_torch(inputs[spec.arg.name].copy())
        return spec.arg.value

    def run(inputs: Mapping[str, Array]) -> dict[str, RuntimeTensor]:
        recorder = _Recorder(program.graph_module, wanted)
        with torch.no_grad():
            results = recorder.run(
                *(argument(s, inputs) for s in program.graph_signature.input_specs)
            )
        outputs = [each for each in results if isinstance(each, torch.Tensor)]
        tensors = recorder.tensors | dict(zip(output_names(len(outputs)), outputs, strict=True))
        return {name: RuntimeTensor(to_numpy(tensor)) for name, tensor in tensors.items()}

    return run


class _Recorder(torch.fx.Interpreter):
    """An interpreter that keeps copies of some results, since a later node may change them."""

    def __init__(self, module: Any, wanted: set[str]) -> None:
        super().__init__(module)
        self.tensors: dict[str, Any] = {}
        self._wanted = wanted

    def run_node(self, node: Any) -> Any:
        result = super().run_node(node)
        if node.name in self._wanted and isinstance(result, torch.Tensor):
            self.tensors[node.name] = result.clone(memory_format=torch.contiguous_format)
        return result
