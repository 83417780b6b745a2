"""An exported library as a function of NumPy arrays.

An export's NAME.py joins manifest.py, caches.py and this file, so they import nothing else of ours.
"""

import ast
import bisect
import ctypes
import functools
import importlib
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.errors import InputError, TunerError
from tuner.runtime.caches import CacheLayout
from tuner.runtime.manifest import ALIGNMENT, ArraySpec, CallStatus, Manifest, SizeSpec

Array = NDArray[Any]
Entry = Callable[..., int]
# The quickest way from an array to a pointer: a third of the time of `array.ctypes.data`.
_pointer_to: Callable[[Any], Any] = (ctypes.c_char * 0).from_buffer
_BYTE = np.dtype(np.uint8)
# Aligning a result takes a microsecond, which fewer bytes than this do not win back.
_WORTH_ALIGNING = 4096
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def library_of(manifest: Manifest, symbols: ctypes.CDLL) -> "Library":
    parts = "prepare", "run_in_place" if manifest.caches else "run"
    prepare, run = (symbols[f"{manifest.symbol}_{part}"] for part in parts)
    return (RangedLibrary if manifest.sizes else Library)(manifest, prepare, run, {})


class Library:
    """An exported library as a function of NumPy arrays.

    Call it with arrays, in order or by name. It may be called from several threads at once.
    """

    def __init__(
        self, manifest: Manifest, prepare: Entry, run: Entry, bound: Mapping[int, Array]
    ) -> None:
        if any(spec.dtype not in np.sctypeDict for spec in (*manifest.inputs, *manifest.outputs)):
            importlib.import_module("ml_dtypes")  # teaches NumPy names such as bfloat16
        self._prepare, self._run, self._bound = prepare, run, bound
        self._take_shapes(manifest)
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
    def sizes(self) -> tuple[SizeSpec, ...]:
        """The `name`, `low` and `high` of each size that may differ from call to call."""
        return self._manifest.sizes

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
        return type(self)(self._manifest, self._prepare, self._run, bound)

    def __call__(self, /, *arrays: Array, **named: Any) -> Any:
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
            if size < _WORTH_ALIGNING and dtype.isbuiltin == 1:  # bfloat16 has no buffer format
                results.append(np.empty(shape, dtype))
                args.append(_pointer_to(results[-1]))
                continue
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

    def _take_shapes(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._free = [
            (position, spec.shape, np.dtype(spec.dtype))
            for position, spec in enumerate(manifest.inputs)
            if position not in self._bound
        ]
        fixed = () if manifest.sizes else self.outputs
        self._results = [(spec.shape, np.dtype(spec.dtype), _size(spec)) for spec in fixed]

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
        fix = f"pass {_listed(self.inputs) or 'nothing'}"
        if self.sizes:
            fix += f", and by keyword any of the sizes {', '.join(s.name for s in self.sizes)}"
        raise InputError(f"the library {cause}; {fix}")


class RangedLibrary(Library):
    """A library whose sizes may differ from call to call.

    It reads them from the shapes of the arrays. One that no shape shows is a keyword argument.
    """

    def __init__(
        self, manifest: Manifest, prepare: Entry, run: Entry, bound: Mapping[int, Array]
    ) -> None:
        super().__init__(manifest, prepare, run, bound)
        self._for_shapes = functools.lru_cache(1024)(self._at_shapes)
        highs = {size.name: size.high for size in manifest.sizes}
        self._longest = [
            _extent(self.outputs[c.output].shape[c.axis], highs) for c in manifest.caches
        ]

    def __call__(self, /, *arrays: Array, **named: Any) -> Any:
        given = tuple(
            (size.name, _whole(size.name, named.pop(size.name)))
            for size in self.sizes
            if size.name in named and np.ndim(named[size.name]) == 0
        )
        if named or len(arrays) != len(self._free):
            arrays = self._in_order(arrays, named)
        return self._for_shapes(tuple(map(np.shape, arrays)), given)(*arrays)

    def _at_shapes(
        self, shapes: tuple[tuple[int, ...], ...], given: tuple[tuple[str, int], ...]
    ) -> Callable[..., Any]:
        """This library with fixed sizes. It shares the packed constants."""
        sizes = self._sizes_from(shapes, dict(given))
        shape_at = functools.cache(lambda shape: tuple(_extent(n, sizes) for n in shape))
        inputs, outputs = (
            tuple(ArraySpec(s.name, shape_at(s.shape), s.dtype) for s in specs)
            for specs in (self._manifest.inputs, self._manifest.outputs)
        )
        values, run = [ctypes.c_int64(sizes[size.name]) for size in self.sizes], self._run
        fixed = object.__new__(Library)
        vars(fixed).update(vars(self), _run=lambda state, *arrays: run(state, *values, *arrays))
        manifest = replace(self._manifest, inputs=inputs, outputs=outputs, sizes=())
        if manifest.caches:
            return _InPlaceCall(fixed, manifest, self._longest)
        fixed._take_shapes(manifest)
        return fixed

    def _sizes_from(self, shapes: Sequence[Sequence[int]], sizes: dict[str, int]) -> dict[str, int]:
        shown: dict[str, int] = {}
        for spec, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(spec.shape):
                raise InputError(f"{spec.name} has shape {shape}; pass {_listed((spec,))}")
            shown = {f: n for f, n in zip(spec.shape, shape, strict=True) if type(f) is str} | shown
        sizes = {size.name: shown[size.name] for size in self.sizes if size.name in shown} | sizes
        for size in self.sizes:
            for formula, extent in shown.items():
                if set(re.findall(r"[a-z]\w*", formula)) - set(sizes) == {size.name}:
                    sizes[size.name] = _solved(formula, extent, size, sizes)
            span = f"{size.low} to {size.high}"
            if size.name not in sizes:
                raise InputError(f"no shape shows {size.name}; pass {size.name}=N, from {span}")
            if not size.low <= sizes[size.name] <= size.high:
                raise InputError(
                    f"{size.name} is {sizes[size.name]}, and the library takes {span}; "
                    "export it with a wider range"
                )
        return sizes


class _InPlaceCall:
    """A library at fixed sizes that is given the buffer of each cache, and not its two arrays."""

    def __init__(self, library: Library, manifest: Manifest, longest: Sequence[int]) -> None:
        inputs, outputs = list(manifest.inputs), dict(enumerate(manifest.outputs))
        free = [position for position, _, _ in library._free]
        self._library, self._caches = library, []
        for cache, most in zip(manifest.caches, longest, strict=True):
            past, present = inputs[cache.input], outputs.pop(cache.output)
            layout = CacheLayout(present.shape, present.dtype, cache.axis, most)
            inputs[cache.input] = ArraySpec(past.name, layout.stored_shape, past.dtype)
            self._caches.append((free.index(cache.input), past, layout, cache.output))
        self._others = list(outputs)
        library._take_shapes(replace(manifest, inputs=(*inputs,), outputs=(*outputs.values(),)))

    def __call__(self, *arrays: Array) -> Any:
        given, results = list(arrays), {}
        for position, past, layout, output in self._caches:
            given[position], results[output] = layout.extend(_checked(given[position], past))
        others = self._library(*given)
        results |= zip(self._others, others if type(others) is tuple else [others], strict=True)
        return results[0] if len(results) == 1 else tuple(results[i] for i in range(len(results)))


def _extent(extent: int | str, sizes: Mapping[str, int]) -> int:
    def value(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](value(node.left), value(node.right))
        if isinstance(node, ast.UnaryOp):
            return -value(node.operand)
        return sizes[node.id] if isinstance(node, ast.Name) else node.value

    return value(ast.parse(extent, mode="eval").body) if isinstance(extent, str) else extent


def _solved(formula: str, extent: int, size: SizeSpec, known: Mapping[str, int]) -> int:
    """The least size at which a formula, which grows with it, reaches the extent."""
    every = range(size.high + 1)
    return bisect.bisect_left(
        every, extent, key=lambda n: _extent(formula, {**known, size.name: n})
    )


def _whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InputError(f"{name} is {value!r}; pass a whole number") from None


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
    return ", ".join(
        f"{spec.name}: {spec.dtype}[{', '.join(map(str, spec.shape))}]" for spec in specs
    )
