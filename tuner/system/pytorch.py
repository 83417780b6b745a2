"""PyTorch's archives and tensors, for its reader, its reference and its back end alike."""

import contextlib
import json
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch.export.graph_signature import InputKind, TensorArgument
from torch.utils import _pytree as pytree

from tuner.errors import InputError

_CONTAINER = re.compile(r'\\"type\\": \\"([\w.]+)\\"')


def load_program(path: Path) -> Any:
    """The ExportedProgram in a .pt2 file. PyTorch unpickles parts of it."""
    fix = "save it with torch.export.save(torch.export.export(model, inputs), path)"
    try:
        with quiet():
            _accept_containers(path)
            with path.open("rb") as file:
                return torch.export.load(file)
    except Exception as error:
        raise InputError(
            f"{path} is not an exported program that PyTorch {torch.__version__} loads "
            f"({first_line(error)}); {fix}"
        ) from error


def _accept_containers(path: Path) -> None:
    """Results may lie in a class of the model's own package, and we need only the tensors."""
    with zipfile.ZipFile(path) as archive:
        graphs = [name for name in archive.namelist() if re.search(r"models/.*\.json$", name)]
        text = "".join(archive.read(name).decode() for name in graphs)
    for name in set(_CONTAINER.findall(text)) - set(pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE):
        kind = type(name.rpartition(".")[2], (tuple,), {})
        pytree.register_pytree_node(
            kind,
            lambda held: held,
            lambda children, context, kind=kind: kind((list(children), context)),
            serialized_type_name=name,
            to_dumpable_context=json.dumps,
            from_dumpable_context=lambda context: context,
        )


def tensor_inputs(program: Any) -> dict[str, Any]:
    """The tensors that a caller gives, in order, as stand-ins with a shape and a type."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return {
        spec.arg.name: values[spec.arg.name]
        for spec in program.graph_signature.input_specs
        if spec.kind == InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    }


def output_names(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{number}" for number in range(count)]


def to_numpy(tensor: Any) -> NDArray[Any]:
    """The same memory."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_torch(array: NDArray[Any]) -> Any:
    """The same memory, unless it is read-only as a cache is, which no tensor can be."""
    array = array if array.flags.writeable else array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def first_line(error: BaseException) -> str:
    """Of the innermost cause, since PyTorch wraps it in pages of advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch's exporters remark on things that our user cannot change."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnx_ir")]
    with warnings.catch_warnings(), contextlib.ExitStack() as restore:
        warnings.simplefilter("ignore")
        for logger in loggers:
            restore.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
