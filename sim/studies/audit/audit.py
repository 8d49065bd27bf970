"""One audit, from a recording's path to its findings."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from sim.core.errors import InputError, log
from sim.io.documents import Overrides
from sim.models.loading import load_model
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.audit.recording import Recording
from sim.studies.audit.replay import Found, Replay
from sim.studies.audit.steps import StepSample
from sim.studies.audit.survey import Survey, survey

_SETTABLE = ("numerics.logit_tolerance", "numerics.max_minutes")
_WARN_MINUTES = 5


@dataclass(frozen=True)
class Audit:
    recording: Recording
    scenario: Scenario
    survey: Survey
    replay: Replay
    steps: StepSample
    findings: list[Found]  # earliest first


def run_audit(path: Path, overrides: Overrides, progress: Callable[[int, int], None] | None = None) -> Audit:
    if others := [key for key in overrides if key not in _SETTABLE]:
        raise InputError(f"--set {others[0]}: does not apply to a recording. An audit takes {' and '.join(_SETTABLE)}.")
    recording = Recording(path)
    pool = recording.pool
    pool_keys = {"engine.block_size": pool.block_size, "engine.num_gpu_blocks_override": pool.num_blocks}
    scenario = loading.load(None, {"mode": "numeric", **pool_keys, **overrides})
    size = survey(recording, scenario.numerics.max_minutes)
    if size.seconds > 60 * _WARN_MINUTES:
        log.warning(f"{path}: the replay of {size.steps:,} steps will take about {size.seconds / 60:.0f} minutes.")
    replay = Replay(pool, size, load_model(scenario.numerics.model), scenario.numerics.logit_tolerance)
    steps = StepSample(pool, size)
    with threadpool_limits(1, "blas"), np.errstate(all="ignore"):  # a NaN is for the checks to report
        # An engine that is still running may have added lines since the survey.
        for _, step in zip(range(size.steps), recording.steps()):
            mistakes = len(replay.mistakes)
            listed = replay.step(step)
            steps.add(step, listed, failing=len(replay.mistakes) > mistakes)
            if progress:
                progress(step.number + 1, size.steps)
        findings = replay.conclude()
    return Audit(recording, scenario, size, replay, steps, findings)
