"""The format `trace`: each task's variant, parameters and trace, as JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from search_spaces.candidate import Candidate
from search_spaces.variants import Variant
from tuner.exporting.job import Job
from tuner.exporting.program_check import check_programs
from tuner.exporting.selection import is_tuned

FORMAT = 1


def write(job: Job, path: Path) -> None:
    document = {
        "format": FORMAT,
        "workload": job.workload.source.name,
        "target": job.target.key,
        "threads": job.target.threads,
        "tasks": [_entry(job, i, candidate) for i, candidate in enumerate(job.candidates)],
    }
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def check(job: Job, path: Path) -> None:
    job.register_intrinsics()
    entries = json.loads(path.read_text(encoding="utf-8"))["tasks"]
    programs = [
        Candidate(Variant(**entry["variant"]), json.dumps(entry["trace"])).program(
            distinct.task, job.target
        )
        for distinct, entry in zip(job.workload.tasks, entries, strict=True)
    ]
    check_programs(job, programs)


def _entry(job: Job, number: int, candidate: Candidate) -> dict[str, Any]:
    distinct, trial = job.workload.tasks[number], job.trials[number]
    return {
        "workload": distinct.record.label,
        "workload_id": distinct.record.workload_id,
        "tuned": is_tuned(trial),
        "device": trial and trial.scope.device,
        "space": trial and trial.record.space,
        "space_version": trial and trial.record.space_version,
        "params": trial and dict(trial.record.params),
        **({trial.record.unit: trial.cost} if trial else {}),
        "variant": asdict(candidate.variant),
        "block_names": dict(distinct.task.block_names),
        "trace": json.loads(candidate.trace),
    }
