"""A library from a `Toolchain`, loaded into this process."""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from search_spaces.accelerator.description import Description
from search_spaces.ir import PrimFunc
from tuner.measure.accelerator.toolchain import Toolchain
from tuner.system.compiler import find_compiler
from tuner.system.faults import Fault
from tuner.system.loader import LoadError, SharedObject


class AcceleratorLibrary:
    """An accelerator's kernels, loaded together with their driver or the simulator.

    It is unloaded with the last reference, since a simulator's memories are large.
    """

    def __init__(self, code: bytes) -> None:
        try:
            self._loaded = SharedObject(code)
        except LoadError as error:
            raise Fault("build_error", f"it cannot be loaded: {error}") from None
        self._native = self._loaded.symbols
        self.is_simulated = hasattr(self._native, "sim_cycles")
        if self.is_simulated:
            self._native.sim_cycles.restype = ctypes.c_double
            self._native.sim_fault.restype = ctypes.c_char_p

    def __getitem__(self, name: str) -> Callable[..., float]:
        """A function of TVM tensors, as a module of TVM's would give."""
        return lambda *tensors: self.cost(name, tensors)

    def cost(self, name: str, tensors: Sequence[Any], calls: int = 1) -> float:
        """Simulated cycles or seconds for each call. Raises Fault if the simulator objects."""
        native = self._native
        arrays = (ctypes.c_void_p * len(tensors))(*(each.data_ptr() for each in tensors))
        repeat = native[f"tuner_repeat_{name}"]
        if self.is_simulated:
            native.sim_reset()
        start = time.perf_counter()
        repeat(arrays, ctypes.c_long(calls))
        seconds = time.perf_counter() - start
        if not self.is_simulated:
            return seconds / calls
        if fault := native.sim_fault():
            raise Fault("run_error", f"simulator: {fault.decode()}")
        return max(native.sim_cycles() / calls, 1.0)


def simulated(description: Description, functions: Mapping[str, PrimFunc]) -> AcceleratorLibrary:
    """The functions on the simulator, built with this machine's compiler."""
    toolchain = Toolchain.with_simulator(find_compiler(None, None), description)
    return AcceleratorLibrary(toolchain.library(functions))
