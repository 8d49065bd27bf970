"""The functions behind `sim.run` and `sim.sweep`."""

import os
from collections.abc import Sequence

from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
from sim.core.errors import InputError
from sim.io.documents import UserMapping
from sim.results.result import Result
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.search.points import SweepRow
from sim.studies.search.sweep import run_sweep

ScenarioLike = Scenario | UserMapping | str | os.PathLike[str]


def _scenario(scenario: ScenarioLike, overrides: UserMapping | None) -> Scenario:
    if isinstance(scenario, str | os.PathLike):
        return loading.load(scenario, overrides)
    given = scenario if isinstance(scenario, Scenario) else loading.from_mapping(scenario)
    return loading.override(given, overrides) if overrides else given


def run(
    scenario: ScenarioLike, overrides: UserMapping | None = None, *, accepted: Sequence[Sequence[int]] | None = None
) -> Result:
    """Run a scenario, given as an object, a mapping or a path. Nothing is written until `Result.save`.

    `overrides` maps dotted keys to values. `accepted`, from a numeric result, replaces timing mode's draws.
    """
    setup = resolve(_scenario(scenario, overrides))
    if accepted is not None and (setup.scenario.mode != "timing" or setup.deployment.draft_method == "ngram"):
        raise InputError("accepted: replay needs mode: timing, and drafts of a fixed number such as MTP's.")
    return Result(Simulation(setup, accepted=accepted).run())


def sweep(
    scenario: ScenarioLike,
    overrides: UserMapping | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
) -> list[SweepRow]:
    """Run the scenario's `sweep.grid`, and return the rows of `results.csv`.

    With `out`, finished runs are stored there and a second call resumes. `jobs` defaults to the local cores, and
    `cluster` is the address of a Dask scheduler.
    """
    return run_sweep(_scenario(scenario, overrides), out, jobs, cluster).rows
