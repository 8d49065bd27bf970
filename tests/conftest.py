import importlib.util
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, settings

from sim.cli import main

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def missing(reason):
    """What a contributor may lack, CI must have."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def data():
    path = Path(os.environ.get("MIXSTEP_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not path.is_dir():
        missing(f"no public data at {path}; set MIXSTEP_DATA")
    return path


@pytest.fixture
def vllm():
    if not importlib.util.find_spec("vllm"):
        missing("vLLM is not installed; run python -m sim.scheduling.vllm_install")


@pytest.fixture(scope="session")
def transformers():
    if not importlib.util.find_spec("transformers"):
        missing("transformers is not installed")
    return importlib.import_module("transformers")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class Finished:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    def run(*args):
        capfd.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return Finished(status, *capfd.readouterr())

    return run


@pytest.fixture
def fuzz(cli):
    def run(scenario, *flags):
        return cli("fuzz", write("s.yaml", scenario), "--out", "out", "--force", "--no-dashboard", "--json", *flags)

    return run


def write(name, document):
    Path(name).write_text(document if isinstance(document, str) else yaml.safe_dump(document, sort_keys=False))
    return Path(name)


def printed_in(page, name):
    """The file that a page of the docs prints in a block that starts with `# NAME`."""
    return re.search(rf"# {re.escape(name)}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]


def mtp(k, **more):
    return {"method": "mtp", "num_speculative_tokens": k, **more}


def listed(*lengths):
    return {"requests": [{"input_len": prompt, "output_len": output} for prompt, output in lengths]}


@pytest.fixture(scope="module")
def browser():
    from browsers import chromium

    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Opens a folder's page. An error in the page, or a request to the network, fails the test."""
    from browsers import visiting

    with visiting(browser) as open_page:
        yield open_page
