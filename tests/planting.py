"""Plants mistakes in the scheduler that the docs print, and reads what the checks say."""

from conftest import printed_in, write

import sim

SIMPLE = printed_in("schedulers.md", "simple.py")
VISION = "Qwen2.5-VL-7B-Instruct"


def simple_with(*changes, **engine):
    """Engine keys for the scheduler that the docs print, with each old text replaced by the new one after it."""
    source = SIMPLE
    for old, new in zip(changes[::2], changes[1::2]):
        assert source.count(old) == 1
        source = source.replace(old, new)
    write("mine.py", source)
    return {"scheduler_cls": "mine.py:Simple", "block_size": 8, **engine}


def first_finding(scenario, overrides=None):
    summary = sim.run(scenario, overrides).summary
    return (summary["engine_findings"] or summary["correctness"]["findings"])[0]


def explained(cli, scenario):
    assert cli(write("s.yaml", scenario), "--out", "run", "--no-dashboard").status == 1
    return cli("explain", "run", "--json").json
