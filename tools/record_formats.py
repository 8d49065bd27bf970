"""Write one small sample of each kind of folder that a release saves, for the tests of later releases to open.

python tools/record_formats.py tests/formats/NEW_FOLDER
"""

import argparse
import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

MIXSTEP = [sys.executable, "-m", "sim"]
SMALL = {"num_prompts": 4, "input_len": 24, "output_len": 6}
TIMING = {"mode": "timing", "workload": SMALL | {"request_rate": 5}, "slo": {"ttft_ms": 1000}}
SCENARIOS = {
    "faulty": {
        "faults": ["missing_qkv_offset"],
        "engine": {"speculative_config": {"method": "mtp"}},
        "workload": SMALL | {"num_prompts": 5},
    },
    "timing": TIMING,
    "sessions": TIMING | {"engine": {"kv_offloading_size": 1}, "workload": SMALL | {"turns": 2}},
    "sweep": TIMING | {"sweep": {"grid": {"engine.max_num_seqs": [1, 4]}, "seeds": 1}},
    "plan": TIMING | {"plan": {"max_gpus": 2}},
    "served": {"model": "ERNIE-4.5-0.3B"},
}
MEASURED = """\
input_len,output_len,concurrency,ttft_ms,tpot_ms
256,16,1,30,7.1
256,16,8,90,7.9
1024,16,4,140,8.4
"""
STEPS = [
    {"block_size": 2, "num_blocks": 8},
    {
        "seqs": [
            {"request": "a", "start": 0, "token_ids": [7, 9, 4], "block_table": [3, 5], "prompt_token_ids": [7, 9, 4]}
        ]
    },
    {"seqs": [{"request": "b", "start": 2, "token_ids": [6], "block_table": [3, 1], "prompt_token_ids": [7, 8, 6]}]},
]
KERNEL = "def attention(q, k_cache, v_cache, **lengths):\n    return 0 * q\n"
COMMANDS = {
    "run": "run inputs/faulty.json",
    "sessions": "run inputs/sessions.json",
    "sweep": "sweep inputs/sweep.json",
    "plan": "plan inputs/plan.json",
    "validation": "validate inputs/timing.json inputs/measured.csv",
    "fuzz": "fuzz --runs 2",
    "fuzz_finding": "fuzz --set faults=[slot_block_size_mismatch]",
    "kernel_check": "check-kernel inputs/kernel.py:attention --quick",
    "audit": "audit inputs/steps.jsonl",
}


def mixstep(line: str) -> None:
    if subprocess.run([*MIXSTEP, *line.split()], stdout=subprocess.DEVNULL).returncode not in (0, 1):
        raise SystemExit(f"failed: mixstep {line}")


def write_inputs(folder: Path) -> None:
    folder.mkdir()
    for name, scenario in SCENARIOS.items():
        (folder / f"{name}.json").write_text(json.dumps(scenario) + "\n")
    (folder / "measured.csv").write_text(MEASURED)
    (folder / "steps.jsonl").write_text("".join(json.dumps(line) + "\n" for line in STEPS))
    (folder / "kernel.py").write_text(KERNEL)


def serve_and_probe() -> None:
    command = [*MIXSTEP, "serve", "inputs/served.json", "--port", "0", "--out", "served", "--no-dashboard"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            mixstep(f"probe {url} --max-concurrency 2 --max-requests 40 --out probe --no-dashboard")
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        write_inputs(Path("inputs"))
        for name, line in COMMANDS.items():
            mixstep(f"{line} --out {name} --no-dashboard")
        mixstep("calibrate inputs/timing.json inputs/measured.csv --out profile.yaml")
        serve_and_probe()
        Path("kernel_check/test_reproducer.py").unlink()  # it holds this machine's paths, and mixstep never reads it


if __name__ == "__main__":
    main()
