"""An exported library as a function of NumPy arrays.

An export's NAME.py is made of manifest.py and this file, so both import nothing else of ours.
"""

import ctypes
import importlib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.errors import InputError, TunerError
from tuner.runtime.manifest import ALIGNMENT, ArraySpec, CallStatus, Manifest

Array = NDArray[Any]
Entry = Callable[..., int]
# The quickest way from an array to a pointer: a third of the time of `array.ctypes.data`.
_pointer_to: Callable[[Any], Any] = (ctypes.c_char * 0).from_buffer
_BYTE = np.dtype(np.uint8)


def library_of(manifest: Manifest, symbols: ctypes.CDLL) -> "Library":
    prepare, run = (symbols[f"{manifest.symbol}_{part}"] for part in ("prepare", "run"))
    return Library(manifest, prepare, run, {})


class Library:
    """An exported library as a function of NumPy arrays.

    Call it with arrays, in order or by name. It may be called from several threads at once.
    """

    def __init__(
        self, manifest: Manifest, prepare: Entry, run: Entry, bound: Mapping[int, Array]
    ) -> None:
        if any(spec.dtype not in np.sctypeDict for spec in (*manifest.inputs, *manifest.outputs)):
            importlib.import_module("ml_dtypes")  # teaches NumPy names such as bfloat16
        self._manifest, self._prepare, self._run = manifest, prepare, run
        self._bound = bound
        self._free = [
            (position, spec.shape, np.dtype(spec.dtype))
            for position, spec in enumerate(manifest.inputs)
            if position not in bound
        ]
        self._results = [(spec.shape, np.dtype(spec.dtype), _size(spec)) for spec in self.outputs]
        # The arguments that stay the same: the state, then a pointer or None for each input.
        self._fixed: list[Any] = [None] * (1 + len(manifest.inputs))
        for position, array in bound.items():
            self._fixed[1 + position] = _pointer(array)
        self._is_prepared = all(position in bound for position in manifest.prepare_reads)
        if self._is_prepared and manifest.state_bytes:
            self._fill_state(self._fixed)

    @property
    def inputs(self) -> tuple[ArraySpec, ...]:
        """The `name`, `shape` and `dtype` of each array that a call takes."""
        return tuple(self._manifest.inputs[position] for position, _, _ in self._free)

    @property
    def outputs(self) -> tuple[ArraySpec, ...]:
        return self._manifest.outputs

    @property
    def threads(self) -> int:
        return self._manifest.threads

    def bind(self, /, **constants: Array) -> "Library":
        """Copies and prepares constants once. The result takes the remaining inputs."""
        specs = self._manifest.inputs
        unbound = {specs[i].name: i for i in self._manifest.bindable if i not in self._bound}
        bound = dict(self._bound)
        for name, value in constants.items():
            if name not in unbound:
                fix = f"bind {', '.join(unbound)}" if unbound else "call it as it is"
                raise InputError(f"{name!r} is not an unbound constant of this library; {fix}")
            spec = specs[unbound[name]]
            copy = bound[unbound[name]] = _aligned(_size(spec)).view(spec.dtype).reshape(spec.shape)
            copy[...] = _checked(value, spec)
        return Library(self._manifest, self._prepare, self._run, bound)

    def __call__(self, /, *arrays: Array, **named: Array) -> Any:
        """Returns a new array, or a tuple of them if there are several outputs."""
        # Kernels may take only microseconds, so the usual path here calls no Python function.
        if named or len(arrays) != len(self._free):
            arrays = self._in_order(arrays, named)
        args = self._fixed.copy()
        for array, (position, shape, dtype) in zip(arrays, self._free):  # noqa: B905
            is_usual = type(array) is np.ndarray and array.dtype is dtype and array.flags.aligned
            if not is_usual or array.shape != shape:
                array = _checked(array, self._manifest.inputs[position])
            try:
                args[1 + position] = _pointer_to(array)
            except (TypeError, ValueError):
                args[1 + position] = _pointer(array)
        if not self._is_prepared:
            self._fill_state(args)
        results = []
        for shape, dtype, size in self._results:
            memory = np.empty(size + ALIGNMENT, _BYTE)
            start = _pointer_to(memory)
            offset = -ctypes.addressof(start) % ALIGNMENT
            args.append(ctypes.byref(start, offset))
            results.append(np.ndarray(shape, dtype, memory, offset))
        if status := self._run(*args):
            raise _failure(status)
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<Library ({_listed(self.inputs)}) -> {_listed(self.outputs)}>"

    def _fill_state(self, args: list[Any]) -> None:
        args[0] = _pointer(_aligned(self._manifest.state_bytes))
        if status := self._prepare(*args):
            raise _failure(status)

    def _in_order(self, arrays: tuple[Array, ...], named: dict[str, Array]) -> tuple[Array, ...]:
        names = [spec.name for spec in self.inputs]
        rest = names[len(arrays) :]
        if len(arrays) > len(names):
            cause = f"got {len(arrays)} arrays"
        elif extra := [name for name in named if name not in rest]:
            cause = f"got {extra[0]!r} twice" if extra[0] in names else f"has no input {extra[0]!r}"
        elif missing := [name for name in rest if name not in named]:
            cause = f"got no {', '.join(missing)}"
        else:
            return (*arrays, *(named[name] for name in rest))
        raise InputError(f"the library {cause}; pass {_listed(self.inputs) or 'nothing'}")


def _checked(value: Any, spec: ArraySpec) -> Array:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        raise InputError(f"{spec.name} is not an array; pass {_listed((spec,))}") from None
    if array.shape != spec.shape:
        raise InputError(f"{spec.name} has shape {array.shape}; pass one of shape {spec.shape}")
    if array.dtype != spec.dtype:
        raise InputError(
            f"{spec.name} has dtype {array.dtype}; convert it with .astype({spec.dtype!r})"
        )
    return array if array.flags.aligned else array.copy()


def _failure(status: int) -> Exception:
    if status == CallStatus.ERROR_CPU:
        return InputError(
            "this CPU lacks instructions that the library uses; export it for this CPU"
        )
    return TunerError("the library's call failed; check that enough memory is free")


def _pointer(array: Array) -> Any:
    """A pointer to the elements in row-major order, which keeps them alive."""
    return np.ascontiguousarray(array).ctypes.data_as(ctypes.c_void_p)


def _aligned(size: int) -> Array:
    memory = np.empty(size + ALIGNMENT, _BYTE)
    offset = -memory.ctypes.data % ALIGNMENT
    return memory[offset : offset + size]


def _size(spec: ArraySpec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def _listed(specs: tuple[ArraySpec, ...]) -> str:
    return ", ".join(f"{spec.name}: {spec.dtype}{list(spec.shape)}" for spec in specs)
