"""Reads any workload into a graph, and finds its distinct tasks."""

import hashlib
import importlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tvm import s_tir

from db.records import SourceRecord
from search_spaces import ir
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.errors import InputError
from tuner.graph.description import describe
from tuner.graph.identity import workload_id
from tuner.graph.memory import check_fits_memory
from tuner.graph.operator_graph import OperatorGraph
from tuner.graph.passes.context import GraphChoices, PassContext
from tuner.graph.passes.pipeline import lower_graph
from tuner.graph.task_graph import DistinctTask, Graph, Step, Workload
from tuner.workloads.formats import FORMATS, WorkloadFile
from tuner.workloads.python_file import graph_of_object
from tuner.workloads.source import check_dims, identify
from tuner.workloads.spec_graph import graph_of_spec


def load_workload(
    workload: str | os.PathLike[str] | Any,
    dims: Mapping[str, int],
    target: Target | None = None,
    choices: GraphChoices | None = None,
) -> Workload:
    """`workload` is a spec, a file, a PrimFunc or an IRModule. `dims` sets symbolic sizes.

    A model's tasks may depend on the target. That of a spec or a lone function does not.
    """
    context = PassContext(target, choices or GraphChoices(), dims)
    if isinstance(workload, str | os.PathLike):
        source = identify(workload, dims)
        origin = source.origin
        read = _read_file(origin) if isinstance(origin, WorkloadFile) else graph_of_spec(origin)
        path = origin.path.absolute() if isinstance(origin, WorkloadFile) else None
        return replace(_lowered(read, context, (source.key, source.name)), path=path)
    check_dims(dims)
    return _lowered(graph_of_object(workload, dims, "the workload"), context, None)


def lower_again(workload: Workload, context: PassContext) -> Workload:
    """The same workload for another target, other choices or other sizes of its ranges."""
    if workload.operators is None:
        return workload
    known_as = workload.source.key, workload.source.name
    return replace(_lowered(workload.operators, context, known_as), path=workload.path)


def _lowered(
    read: OperatorGraph | Graph, context: PassContext, known_as: tuple[str, str] | None
) -> Workload:
    operators = read if isinstance(read, OperatorGraph) else None
    graph = lower_graph(read, context) if isinstance(read, OperatorGraph) else read
    tasks = _distinct_tasks(graph)
    key, name = known_as or (_key_of_tasks(tasks), _name_of_tasks(tasks))
    if not tasks:
        raise InputError(f"{name} only passes on inputs and constants; give a model that computes")
    counts = tuple((task.record, len(task.steps)) for task in tasks)
    return Workload(SourceRecord(key, name, counts), graph, tasks, operators)


def _read_file(file: WorkloadFile) -> OperatorGraph | Graph:
    suffix = file.path.suffix.lower()
    kind = FORMATS[suffix]
    try:
        reader = importlib.import_module(kind.module)
    except ModuleNotFoundError as error:
        if kind.extra is None:
            raise
        raise InputError(
            f"reading {suffix} files needs the package {error.name}; "
            f"in the clone, run: pip install '.[{kind.extra}]'"
        ) from None
    read = reader.read(file)
    return replace(read, steps=kind.steps) if isinstance(read, OperatorGraph) else read


def _distinct_tasks(graph: Graph) -> tuple[DistinctTask, ...]:
    ids = {task: workload_id(task) for task in dict.fromkeys(step.task for step in graph.steps)}
    steps_by_id: dict[str, list[Step]] = {}
    for step in graph.steps:
        steps_by_id.setdefault(ids[step.task], []).append(step)
    tasks = tuple(
        DistinctTask(steps[0].task, describe(steps[0].task), tuple(steps))
        for steps in steps_by_id.values()
    )
    for task in tasks:
        check_fits_memory(task.record.label, _buffers_of(task.task))
    return tasks


def _buffers_of(task: Task) -> list[ir.Buffer]:
    body = task.original.body
    allocated = body.block.alloc_buffers if isinstance(body, s_tir.SBlockRealize) else []
    return [*task.original.params, *allocated]


def _key_of_tasks(tasks: tuple[DistinctTask, ...]) -> str:
    text = " ".join(f"{task.record.workload_id}*{len(task.steps)}" for task in tasks)
    return f"tasks:{hashlib.sha256(text.encode()).hexdigest()}"


def _name_of_tasks(tasks: tuple[DistinctTask, ...]) -> str:
    return tasks[0].record.label if len(tasks) == 1 else f"a module of {len(tasks)} tasks"
