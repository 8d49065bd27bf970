"""What the flags that many commands share stand for: the scenario, and the place for results."""

from argparse import Namespace
from pathlib import Path

from sim.core.errors import InputError
from sim.results import folder
from sim.results.claims import InUse
from sim.scenario import loading
from sim.scenario.schema import Scenario


def scenario_from(args: Namespace) -> Scenario:
    return loading.load(args.scenario, loading.parse_assignments(args.set))


def out_folder(args: Namespace, name: str) -> Path:
    """The folder stays reserved until the command ends."""
    for path in [Path(args.out)] if args.out else folder.default_paths(name):
        try:
            args.until_exit.enter_context(folder.reserved(path))
            break
        except InUse:
            if args.out:
                raise
    folder.check_free(path, args.force)
    return path


def out_file(args: Namespace) -> Path:
    path = Path(args.out)
    folder.check_usable(path.parent)
    if path.is_dir() or (path.exists() and not args.force):
        fix = "Choose another file, or add --force" if path.is_file() else "Choose a file, not a folder"
        raise InputError(f"--out {path}: already exists. {fix}.")
    return path
