"""The package as it is installed outside the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import ROOT, write
from servers import dask_cluster, serving


def run(*command, status=0):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def mixstep(line, status=0):
    return run("env/bin/mixstep", *line.split(), status=status)


def install(source):
    """Makes the venv `env`, which borrows this one's dependencies. Returns its site-packages."""
    for name in ("sim", "kernels", "dashboards", "configs"):
        shutil.copytree(ROOT / name, f"copy/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "copy")
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./copy")
        target = next(Path().glob("*.whl"))
    else:
        run("git", "-C", "copy", "init")
        run("git", "-C", "copy", "add", ".")
        run("git", "-C", "copy", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Copy")
        target = f"git+{Path('copy').resolve().as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", target, "kernels")
    shutil.rmtree("copy")
    site = next(Path("env").resolve().glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are not read
    return site


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_demo_and_the_shipped_scenarios_run(source):
    site = install(source)
    where = "import importlib.util as u; print(*(u.find_spec(n).origin for n in ('sim', 'sim_kernels', 'kernels')))"
    assert all(path.startswith(str(site)) for path in run("env/bin/python", "-c", where).split())
    assert not any(line.startswith("kernels/") for line in next(site.glob("mixstep-*/RECORD")).read_text().splitlines())
    assert mixstep("").startswith("PASSED")
    assert "Saved" in mixstep("incident one_prefill_per_step")
    example = re.search(r"example is\s+(\S+)\.$", mixstep("sweep configs/budget.yaml", status=2).strip())[1]
    assert "Pareto" in mixstep(f"sweep {example} --set workload.num_prompts=20")


@pytest.mark.peers
def test_each_extras_first_example_runs(vllm, monkeypatch):
    install("wheel")
    monkeypatch.setattr(sys, "executable", str(Path("env/bin/python").absolute()))
    for page in ("numerics", "operators", "vllm"):
        for name, text in re.findall(r"```\w+\n# ([\w.]+)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S):
            write(name, text)

    assert "PASSED" in mixstep("--set numerics.compiled=true")
    assert "PASSED" in mixstep("smol.yaml")
    assert "FAILED" in mixstep("fuzz --set engine.scheduler_cls=patched.py:Patched", status=1)
    with serving(Path(write("scenario.yaml", mixstep("init"))), "--set", "mode=timing") as server:
        assert server.post(prompt="Once upon a time", max_tokens=20).json()["usage"]["completion_tokens"] == 20
    with dask_cluster() as (address, _):
        assert "vllm serve" in mixstep(f"plan service.yaml --cluster {address}")
