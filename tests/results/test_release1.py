"""Release 1's results and public surface, as recorded by `tools/record_release1.py`."""

import json
import runpy

import pytest
from conftest import ROOT

recorder = runpy.run_path(str(ROOT / "tools/record_release1.py"))
SCENARIOS = recorder["scenarios"]()
RESULTS, TRUER = (json.loads((ROOT / f"tests/release1/{name}.json").read_text()) for name in ("results", "truer"))
# These depend on the order in which the processor's BLAS adds, or on what the test pins, or are sentences.
NOT_HELD = {"max_logit_error", "max_draft_logit_error", "near_ties", "distribution", "standing", "message", "notes"}
NOT_HELD |= {"prediction_interval", "memory_gb"}


def assert_holds(found, recorded, path=""):
    """Later releases may add keys, and nothing else."""
    if isinstance(recorded, dict):
        assert found.keys() >= recorded.keys(), path
        for key in recorded.keys() - NOT_HELD:
            assert_holds(found[key], recorded[key], f"{path}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), path
        for n, (own, theirs) in enumerate(zip(found, recorded)):
            assert_holds(own, theirs, f"{path}.{n}")
    elif isinstance(recorded, float):  # the parts of a step are each rounded to a nanosecond, and that adds up
        assert found == pytest.approx(recorded, rel=1e-6, abs=1e-3 if "_ms" in path else 1e-6), path
    else:
        assert found == recorded, path


@pytest.mark.parametrize("name", SCENARIOS)
def test_results_are_those_of_release_1(name):
    found, expected = recorder["results_today"](name), TRUER.get(name, RESULTS[name])
    for part in ("requests", "summary"):
        assert_holds(found[part], expected[part], part)
    if checks := RESULTS[name]["summary"]["correctness"]:  # the text never changes, even where the times do
        assert found["summary"]["correctness"]["output_digest"] == checks["output_digest"]


@pytest.mark.parametrize("release", ["release1/surface.json", "formats/v1_release2/surface.json"])
def test_the_public_surface_only_grows(release):
    promised, found = json.loads((ROOT / "tests" / release).read_text()), recorder["surface"]()
    for kind, names in promised.get("members", {}).items():
        assert set(recorder["members"]()[kind]) >= set(names)
    for part in ("names", "result", "keys"):
        assert set(found[part]) >= set(promised[part])
    for command, flags in promised["flags"].items():
        assert set(found["flags"][command]) >= set(flags)
    for function, arguments in promised["arguments"].items():
        assert found["arguments"][function][: len(arguments)] == arguments
