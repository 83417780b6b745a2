"""Between a candidate and its row in the database."""

from db.records import Params, StoredTrial, TrialRecord, Unit
from search_spaces.candidate import Candidate
from search_spaces.variants import DIRECT, Variant
from tuner.errors import ScheduleError
from tuner.schedules.outcomes import UNTUNED_SLICE, Outcome


def candidate_of(trial: StoredTrial) -> Candidate:
    record = trial.record
    if record.trace is None:
        raise ScheduleError(f"trial {trial.id} has no schedule; tune its workload again")
    variant = Variant(record.variant, record.variant_version, record.variant_args)
    return Candidate(variant, record.trace)


def trial_record(
    space: str, space_version: str, params: Params, outcome: Outcome, unit: Unit
) -> TrialRecord:
    variant = outcome.candidate.variant if outcome.candidate else DIRECT
    return TrialRecord(
        space,
        space_version,
        params,
        outcome.status,
        checked=outcome.status in ("ok", "wrong") and outcome.candidate != UNTUNED_SLICE,
        variant=variant.name,
        variant_version=variant.version,
        variant_args=variant.args,
        trace=outcome.candidate.trace if outcome.candidate else None,
        error=outcome.error,
        unit=unit,
        timings=outcome.timings,
    )
