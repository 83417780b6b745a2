"""Finds the schedules in a user's file, runs them, and notes the line of each step."""

import functools
import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import s_tir, tirx

from search_spaces.errors import tvm_reason
from tuner.errors import InputError
from tuner.workloads.user_code import import_file

FUNCTION = "apply_trace"


class NoSchedule(InputError):
    """The error for a file that runs, but has no schedule function."""


@dataclass(frozen=True, eq=False)
class Recording:
    """The trace of one run of a user's schedule function.

    `lines` has one entry for each step. `failure` is the line that raised, and why.
    """

    module: Any
    function: Callable[[Any], Any]
    trace: Any
    lines: tuple[int, ...]
    failure: tuple[int, str] | None


def record_file(path: Path, member: str | None) -> list[Recording]:
    """An exported file lists its modules and functions in TASKS. Any other holds one of each."""
    members = vars(import_file(path))
    pairs = members.get("TASKS")
    if member or not isinstance(pairs, list) or not all(map(_is_pair, pairs)) or not pairs:
        if not inspect.isfunction(members.get(FUNCTION)):
            raise NoSchedule(f"{path} has no function {FUNCTION}(sch); put the schedule in one")
        pairs = [(_module_of(path, members, member), members[FUNCTION])]
    return [_record(module, function, str(path.resolve())) for module, function in pairs]


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and _is_module(item[0]) and callable(item[1])


def _is_module(item: Any) -> bool:
    return isinstance(item, tvm.IRModule | tirx.PrimFunc)


def _module_of(path: Path, members: dict[str, Any], member: str | None) -> Any:
    found = {name: item for name, item in members.items() if _is_module(item)}
    if not found:
        raise InputError(f"{path} defines no IRModule or PrimFunc; add the one that is scheduled")
    modules = [name for name, item in found.items() if isinstance(item, tvm.IRModule)]
    programs = [name for name in found if name in modules or not _is_intrinsic(found[name])]
    for names in [[member]] if member else [["Module"], ["main"], modules, programs, list(found)]:
        if len({id(found[name]) for name in names if name in found}) == 1:
            return found[names[0]]
    raise InputError(
        f"{path} defines {', '.join(found)}; choose one, as in {path}:{next(iter(found))}"
    )


def _is_intrinsic(func: Any) -> bool:
    """Only the two halves of a tensor intrinsic declare what their root block writes."""
    return isinstance(func.body, s_tir.SBlockRealize) and len(func.body.block.writes) > 0


def _record(module: Any, function: Any, origin: str) -> Recording:
    lines: list[int] = []
    start = getattr(getattr(function, "__code__", None), "co_firstlineno", 1)

    def note(schedule: Any) -> None:
        # Steps that TVM's own rules add in C++ are counted to the next line that calls a method.
        stack = traceback.walk_stack(inspect.currentframe())
        line = next((n for frame, n in stack if frame.f_code.co_filename == origin), start)
        lines.extend([line] * (len(schedule.trace.insts) - len(lines)))

    def noting(method: Any) -> Any:
        @functools.wraps(method)
        def call(self: Any, *args: Any, **keywords: Any) -> Any:
            if method.__name__ == "split":
                _refuse_zero(*args, **keywords)
            result = method(self, *args, **keywords)
            note(self)
            return result

        return call

    public = inspect.getmembers(s_tir.Schedule, inspect.isfunction)
    methods = {name: noting(method) for name, method in public if not name.startswith("_")}
    schedule = type("Schedule", (s_tir.Schedule,), methods)(module, seed=1)
    initial, failure = s_tir.Schedule(module).mod, None
    try:
        function(schedule)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == origin]
        line = frames[-1].lineno if frames else None
        failure = line or start, f"{type(error).__name__}: {tvm_reason(error)}"
    note(schedule)
    return Recording(initial, function, schedule.trace, tuple(lines), failure)


def _refuse_zero(loop: Any = None, factors: Any = (), *_: Any, **__: Any) -> None:
    """Takes the arguments of `split`. TVM would divide by the factor and kill the process."""
    if any(isinstance(factor, int) and factor < 1 for factor in factors):
        raise ValueError(f"split got the factors {list(factors)}, and each must be at least 1")
