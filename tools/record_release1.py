"""Record what release 1 gives, for `tests/results/test_release1.py` to hold.

    PYTHON tools/record_release1.py                   with a Python that has release 1 installed
    python tools/record_release1.py NAME "REASON"     with today's code, when a scenario's times become truer
    python tools/record_release1.py --surface FILE    the public surface of a later release

The second form leaves release 1's record alone, and adds to `truer.json`.
"""

import argparse
import inspect
import json
import re
import sys
from pathlib import Path

import yaml

import sim
import sim_kernels
from sim.cli.parser import _build
from sim.scenario.loading import all_keys

FOLDER = Path(__file__).parent.parent / "tests/release1"
PROFILES = {"h100": "h100", "rtx4090": "rtx4090"}  # by card
RESULT_NAMES = ("summary", "scenario", "passed", "requests", "outputs", "accepted", "save")


def scenarios() -> dict:
    listed = yaml.safe_load((FOLDER / "scenarios.yaml").read_text("utf-8"))
    return {name: scenario for name, scenario in listed.items() if not name.startswith(".")}


def results(scenario: dict, overrides: dict | None = None) -> dict:
    result = sim.run(scenario, overrides)
    rows = result.requests
    return {"summary": result.summary, "requests": {column: [row[column] for row in rows] for column in rows[0]}}


def read(name: str) -> dict:
    return json.loads((FOLDER / name).read_text("utf-8"))


def results_today(name: str) -> dict:
    """With release 1's coefficients and pool, so that a new fit or a truer pool changes nothing here."""
    scenario = scenarios()[name]
    profile = FOLDER / f"profiles/{PROFILES.get(scenario.get('hardware', 'h100'), 'slow')}.yaml"
    blocks = (read("results.json") | read("truer.json"))[name]["summary"]["num_gpu_blocks"]
    return results(scenario, {"profile": str(profile), "engine.num_gpu_blocks_override": blocks})


def surface() -> dict:
    """The names, arguments, flags and keys that users' programs may depend on."""

    def arguments(function) -> list[str]:
        return [f"{p.name}: {p.kind.name}" for p in inspect.signature(function).parameters.values()]

    def flags(command: argparse.ArgumentParser) -> list[str]:
        return [
            f"{name} {choice}".strip()
            for action in command._actions
            for name in action.option_strings or [action.dest]
            for choice in ("", *(action.choices or ()))
        ]

    functions = [sim.load, sim.run, sim.sweep, sim.Result.save, *map(vars(sim_kernels).get, sim_kernels.__all__)]
    result = sim.run({"mode": "timing"})
    return {
        "names": sim.__all__,
        "result": [name for name in RESULT_NAMES if hasattr(result, name)],
        "arguments": {function.__name__: arguments(function) for function in functions},
        "flags": {name: flags(command) for name, command in _build()[1].items()},
        "keys": list(all_keys(sim.Scenario)),
    }


def members() -> dict:
    """The fields and methods of the classes that users' schedulers work with, as far as the manual names them."""
    manual = (FOLDER.parents[1] / "docs/schedulers.md").read_text("utf-8")
    named = set(re.findall(r"`(\w+)", manual)) | set(re.findall(r"def (\w+)", manual))
    classes = [getattr(sim, name) for name in sim.__all__ if name not in ("Scenario", "Result", "InputError")]
    return {
        kind.__name__: sorted(named & {*vars(kind), *inspect.get_annotations(kind)} - {"__init__"})
        for kind in filter(inspect.isclass, classes)
    }


def write(name: str, entries: dict) -> None:
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in entries.items()]
    (FOLDER / name).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--surface"]:
        Path(sys.argv[2]).write_text(json.dumps(surface() | {"members": members()}) + "\n", "utf-8")
    elif sys.argv[1:]:
        name, reason = sys.argv[1:]
        write("truer.json", read("truer.json") | {name: {"reason": reason, **results_today(name)}})
    else:
        write("results.json", {name: results(scenario) for name, scenario in scenarios().items()})
        write("surface.json", surface())
