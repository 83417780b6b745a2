"""The most that this machine computes per second, measured with loops that touch no memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from search_spaces.cpu.dot_products import dot_product_of
from search_spaces.ir import Expr, PrimFunc
from search_spaces.target import Target
from tuner.checking.arrays import GuardedArray
from tuner.errors import InputError
from tuner.exporting.program_check import why_not_run
from tuner.measure.timing import time_calls
from tuner.system.limits import Stop
from tuner.system.workers import Worker

_ROUNDS = 200_000
_SECONDS = 0.2
_PATIENCE_SECONDS = 120.0


@dataclass(frozen=True)
class Peak:
    """The most operations per second on all the target's threads, a multiply-add counting as two.

    `int8` is None for a CPU without a dot product of integers.
    """

    fp32: float
    int8: float | None


def measure_peak(target: Target) -> Peak:
    """Takes about a second. Raises InputError for a target that this machine cannot run."""
    if reason := why_not_run(target) if target.cpu else "it is not a CPU":
        raise InputError(f"the peak of {target.key} cannot be measured, as {reason}; use host")
    environment = {"TVM_NUM_THREADS": str(target.threads), "TVM_BIND_THREADS": "0"}
    with Worker(environment) as worker:
        return worker.call(_PATIENCE_SECONDS, Stop(), _measure, target, lock="exclusive")


def peak_loop(target: Target, dtype: str) -> tuple[Callable[[], None], int] | None:
    """A call at the peak for `float32` or `int8`, and how many operations it does."""
    if target.cpu is None:
        return None
    if dtype == "float32":
        lanes = target.cpu.vector_bytes // 4
        return _built_loop(target, dtype, lanes, lambda s, b: s * b + b, 2 * lanes)
    if (dot := dot_product_of(target.cpu)) is None:
        return None
    name, words, width = dot.instruction, f"int32x{dot.lanes}", dot.lanes * dot.group

    def step(accumulators: Expr, other: Expr) -> Expr:
        # Each accumulator is an operand too, so the compiler cannot hoist the product.
        a = tirx.reinterpret(f"{dot.a_dtype}x{width}", accumulators)
        b = tirx.reinterpret(f"{dot.b_dtype}x{width}", other)
        # Where a kernel needs a separate addition, other units can do that meanwhile.
        operands = (accumulators, a, b) if dot.accumulates else (a, b)
        return tirx.call_llvm_pure_intrin(words, name, *operands)

    return _built_loop(target, "int32", dot.lanes, step, 2 * width)


def _measure(target: Target) -> Peak:
    fp32, int8 = (peak_loop(target, dtype) for dtype in ("float32", "int8"))
    assert fp32 is not None
    return Peak(_best_rate(*fp32), _best_rate(*int8) if int8 else None)


def _best_rate(call: Callable[[], None], operations: int) -> float:
    return operations / min(time_calls(call, _SECONDS, at_least=5))


def _built_loop(
    target: Target, dtype: str, lanes: int, step: Callable[[Expr, Expr], Expr], per_step: int
) -> tuple[Callable[[], None], int]:
    assert target.cpu is not None
    # Enough accumulators to hide the instruction's latency, and few enough for the registers.
    chains = target.cpu.registers * 3 // 4
    func = _loop(target.threads, chains, dtype, lanes, step)
    kernel = tvm.tirx.build(func.with_attr("global_symbol", "main"), target.tvm_target)["main"]
    values = GuardedArray.holding(
        np.full((target.threads, (chains + 1) * lanes), 0.5).astype(dtype)
    )
    return lambda: kernel(values.tensor), target.threads * chains * _ROUNDS * per_step


def _loop(
    threads: int, chains: int, dtype: str, lanes: int, step: Callable[[Expr, Expr], Expr]
) -> PrimFunc:
    """Each thread loads `chains` vectors and one more, updates them by it, and stores them."""
    values = tirx.decl_buffer((threads, (chains + 1) * lanes), dtype, "values")
    # In the scope `local`, TVM would keep these in memory and not in registers.
    accumulators = [tirx.decl_buffer((1,), f"{dtype}x{lanes}") for _ in range(chains + 1)]
    thread, round_ = tirx.Var("thread", "int32"), tirx.Var("round", "int32")

    def place(i: int) -> list[Any]:
        return [thread, tirx.Ramp(i * lanes, 1, lanes)]

    updates = [
        tirx.BufferStore(each, step(each[0], accumulators[-1][0]), [0])
        for each in accumulators[:-1]
    ]
    body = [
        *(tirx.AllocBuffer(each) for each in accumulators),
        *(
            tirx.BufferStore(s, tirx.BufferLoad(values, place(i)), [0])
            for i, s in enumerate(accumulators)
        ),
        tirx.For(round_, 0, _ROUNDS, tirx.ForKind.SERIAL, tirx.SeqStmt(updates)),
        *(tirx.BufferStore(values, each[0], place(i)) for i, each in enumerate(accumulators)),
    ]
    kind = tirx.ForKind.PARALLEL if threads > 1 else tirx.ForKind.SERIAL
    return tirx.PrimFunc([values], tirx.For(thread, 0, threads, kind, tirx.SeqStmt(body)))
