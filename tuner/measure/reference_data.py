"""A task's random inputs with their right result, which every candidate is checked on."""

from tuner.checking.reference import expect, make_inputs
from tuner.measure.build_steps import task_of
from tuner.measure.device import Job

#: How much a worker keeps of the tasks that it has seen.
KEPT_TASK_BYTES = 128 * 2**20


class WorkedExample:
    """Arrays go by their positions among the task's parameters. `names` are for messages."""

    def __init__(self, job: Job) -> None:
        task = task_of(job)
        self.inputs = make_inputs(task, job.seed)
        self.expected = expect(task, self.inputs)
        self.before_the_call = {**self.inputs, **self.expected.poison}
        self.names = {i: f"argument {task.original.params[i].name}" for i in self.before_the_call}
        self.bytes = 2**20 + sum(2 * each.nbytes for each in self.before_the_call.values())
        self.bytes += sum(16 * each.size for each in self.expected.poison.values())
