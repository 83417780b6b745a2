"""A `torch.nn.Module` as a tuned function of tensors."""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from tuner.checking.model.runtimes import RUNTIMES
from tuner.compiling.compiler import build, check_options, read
from tuner.errors import InputError
from tuner.graph.task_graph import Workload
from tuner.runtime.binding import Library
from tuner.system.machine import available_cores
from tuner.system.pytorch import first_line, quiet, to_numpy, to_torch
from tuner.system.workers import prewarm
from tuner.workloads.torch.reader import allowed_range, open_sizes


class CompiledModule:
    """A library that is called as its module was, with the weights that the module had."""

    def __init__(self, library: Library, program: Any) -> None:
        self.library, self._spec = library, program.call_spec
        signature = program.graph_signature
        self._inputs = [s.arg for s in signature.input_specs if s.kind == InputKind.USER_INPUT]
        self._outputs = [s.arg for s in signature.output_specs if s.kind == OutputKind.USER_OUTPUT]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Contiguous tensors are read where they lie, and results are not copied either."""
        arrays = []
        for wanted, given in zip(self._inputs, self._leaves(args, kwargs), strict=True):
            if not isinstance(wanted, TensorArgument):
                if isinstance(given, torch.Tensor) or given != wanted.value:
                    raise InputError(f"{wanted.name} was compiled as {wanted.value!r}; pass that")
            elif isinstance(given, torch.Tensor) and given.is_cpu:
                arrays.append(to_numpy(given))
            else:
                raise InputError(f"{wanted.name} is not a tensor on the CPU; pass one")
        made = self.library(*arrays)
        tensors = map(to_torch, made if isinstance(made, tuple) else (made,))
        results = [
            next(tensors) if isinstance(a, TensorArgument) else a.value for a in self._outputs
        ]
        return pytree.tree_unflatten(results, self._spec.out_spec)

    def _leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        # Walking a tree takes longer than a small model does.
        if not kwargs and len(args) == len(self._inputs) and all(map(torch.is_tensor, args)):
            return args
        try:
            return self._spec.in_spec.flatten_up_to((args, kwargs))
        except ValueError:
            names = ", ".join(each.name for each in self._inputs)
            raise InputError(f"the inputs are not those of the example; pass {names}") from None


@dataclass(frozen=True)
class ReadModule:
    """A module that has been traced and read. Its file lasts as long as `reading` does."""

    program: Any
    workload: Workload
    options: Mapping[str, Any]

    def compile(self) -> CompiledModule:
        return CompiledModule(build(self.workload, self.options), self.program)


def compile_module(model: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> CompiledModule:
    options = dict(options)
    dynamic_shapes = options.pop("dynamic_shapes", None)
    check_options(options)
    is_traced = isinstance(model, torch.export.ExportedProgram)
    program = model if is_traced else traced(model, inputs, dynamic_shapes)
    with reading(program, type(model).__name__, options) as module:
        return module.compile()


def traced(model: Any, inputs: Sequence[Any], dynamic_shapes: Any = None) -> Any:
    """The module's ExportedProgram."""
    tensors = [*model.parameters(), *filter(torch.is_tensor, pytree.tree_leaves(inputs))]
    if elsewhere := [tensor.device for tensor in tensors if not tensor.is_cpu]:
        raise InputError(f"the model or an input is on {elsewhere[0]}; move it with .cpu()")
    try:
        with quiet(), torch.no_grad():
            return torch.export.export(model, tuple(inputs), dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise InputError(
            f"torch.export cannot trace {type(model).__name__} with these {len(inputs)} inputs "
            f'({first_line(error)}); check them, or use torch.compile(model, backend="tuner")'
        ) from error


@contextlib.contextmanager
def reading(program: Any, name: str, options: Mapping[str, Any]) -> Iterator[ReadModule]:
    """The program goes through a file, from which another process runs it as the reference."""
    prewarm(RUNTIMES[".pt2"].module)
    ranges = {n: allowed_range(program, symbol) for n, symbol in open_sizes(program).items()}
    dims = {n: (max(low, 1), high) for n, (low, high) in ranges.items() if math.isfinite(high)}
    threads = options.get("threads") or min(torch.get_num_threads(), available_cores())
    options = {**options, "dims": dims | dict(options.get("dims") or {}), "threads": threads}
    with tempfile.TemporaryDirectory(prefix="tuner-") as folder:
        path = Path(folder, f"{name}.pt2")
        try:
            with quiet():
                torch.export.save(program, path)
        except Exception as error:
            raise InputError(
                f"torch.export cannot save {name} ({first_line(error)}); "
                "have it take and return tensors, tuples and dicts"
            ) from error
        try:
            workload = read(path, options)
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error
        yield ReadModule(program, workload, options)
