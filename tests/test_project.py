"""The tree's rules, and the docs' commands and links."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CONFIGS, ROOT

import sim
from sim.scenario.loading import all_keys


def test_only_the_assembly_knows_which_faults_are_on():
    packages = ("engine", "scheduling", "kv", "executors", "checks", "cluster", "results")
    folders = [ROOT / "kernels", ROOT / "dashboards", *(ROOT / "sim" / name for name in packages)]
    trees = {path: ast.parse(path.read_text()) for folder in folders for path in folder.rglob("*.py")}
    knowing = [path for path, tree in trees.items() for node in ast.walk(tree) if getattr(node, "attr", "") == "faults"]
    assert len(trees) > 50 and knowing == []


def test_help_imports_nothing_heavy():
    code = "import sys, sim.cli; assert not {'numpy', 'pydantic', 'rich', 'yaml'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_reference_lists_every_key():
    scenario, results = ((ROOT / "docs" / name).read_text() for name in ("scenario.md", "results.md"))
    assert [key for key in all_keys(sim.Scenario) if not re.search(rf"\b{key.rpartition('.')[2]}`", scenario)] == []
    summary = sim.run({"workload": {"num_prompts": 1}}).summary
    assert [
        key for key in [*summary, *summary["correctness"]] if not key.endswith("_ms") and f"`{key}`" not in results
    ] == []


@pytest.mark.parametrize(
    "page",
    [
        *("README.md", "docs/schedulers.md", "docs/porters.md", "docs/audit.md", "docs/models.md", "docs/sessions.md"),
        *(pytest.param(page, marks=pytest.mark.slow) for page in ("docs/fuzz.md", "docs/operators.md")),
        *(pytest.param(page, marks=pytest.mark.slow) for page in ("docs/engine-developers.md", "docs/numerics.md")),
        *(pytest.param(page, marks=pytest.mark.peers) for page in ("docs/vllm.md", "docs/vllm-bugs.md")),
    ],
)
def test_the_commands_in_the_guides_run(cli, page, request):
    """A block that starts with `# FILE` is that file. A command that should fail says `# exits 1`."""
    if "vllm" in page:
        request.getfixturevalue("vllm")
    shutil.copytree(CONFIGS, "configs")
    commands = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if name := re.match(r"# ([\w.]+\.\w+)\n", block):
            Path(name[1]).write_text(block.partition("\n")[2])
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                program, *args = shlex.split(line, comments=True)
                if program == "mixstep":
                    done = cli(*args[: args.index(">")] if ">" in args else args)
                    status, commands = done.status, commands + 1
                    if ">" in args:
                        Path(args[-1]).write_text(done.out)
                elif program in ("python", "pytest"):
                    status = subprocess.run(
                        [sys.executable, *(["-m", program] if program == "pytest" else []), *args]
                    ).returncode
                else:  # the two set-up lines, which `.ci/run` runs
                    assert program in ("python3", "source")
                    continue
                assert status == ("# exits 1" in line), line
    assert commands


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
        return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}

    links = [
        (page, page.parent / name if name else page, anchor)
        for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert len(links) > 100 and broken == []
