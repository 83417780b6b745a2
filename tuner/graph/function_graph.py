"""The one-step graph of a single function."""

from search_spaces import ir
from search_spaces.ranges.tasks import true_constants
from search_spaces.task import Task
from tuner.graph.task_graph import Graph, Step, Tensor


def graph_of_task(task: Task) -> Graph:
    """The caller gives the parameters that the task only reads, its constants included."""
    task = true_constants(task)
    tensors = tuple(
        Tensor(str(param.name), ir.shape_of(param), ir.dtype_of(param))
        for param in task.original.params
    )
    return Graph(
        inputs=tuple(tensors[i] for i in task.inputs),
        outputs=tuple(tensors[i] for i in task.outputs),
        steps=(Step(task, tensors),),
        bindable=tuple(tensors[i] for i in sorted(task.constants)),
    )
