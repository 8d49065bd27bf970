"""CPU time and memory, as ratios to release 1 and to AISimulate in the same run, and their growth with the work.

python benchmarks/run.py [--data DIR] [--only NAME,...] [--rounds N] [--release1 VENV] [--aisimulate VENV]
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from meter import in_turn, median, once, ratio
from workloads import cut_azure, workloads

HERE = Path(__file__).resolve().parent
MIXSTEP = [sys.executable, "-m", "sim"]
COMMANDS = ("start", "fuzz", "sweep", "plan", "kernels", "attention")


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        self.traces = args.data.resolve() / "traces"
        self.workloads = workloads(self.traces, cut_azure(self.traces, scratch))

    def arguments(self, name: str, scenario: dict) -> list[str]:
        (self.scratch / f"{name}.json").write_text(json.dumps(scenario))
        return [f"{name}.json", "--out", name, "--force", "--json", *([] if self.args.pages else ["--no-dashboard"])]

    def workload(self, name: str) -> None:
        workload = self.workloads[name]
        commands = {
            "ours": [*MIXSTEP, *self.arguments("ours", workload.scenario(1))],
            "tenth": [*MIXSTEP, *self.arguments("tenth", workload.scenario(0.1))],
        }
        if self.args.release1:
            scenario = self.workloads[workload.release1_runs or name].scenario(1)
            python = self.args.release1.absolute() / "bin/python"
            label = f"release 1 on {workload.release1_runs or name}"
            commands[label] = [python, "-m", "sim", *self.arguments("release1", scenario)]
        if self.args.aisimulate and workload.aisimulate:
            subprocess.run([sys.executable, HERE / "aisimulate_input.py", "ours.json"], cwd=self.scratch, check=True)
            program = self.args.aisimulate.absolute() / "bin/aisimulate"
            commands["AISimulate"] = [
                program,
                "predict",
                "--config",
                "peer.yaml",
                "--output-dir",
                "peer",
                "--overwrite",
            ]

        costs = in_turn(commands, self.scratch, 1 if workload.is_long else self.args.rounds)
        ours = costs.pop("ours")
        growth = ratio(ours, costs.pop("tenth")).cpu_s
        print(f"{name:<22} {median(ours)}; {growth:.1f} times the CPU of a tenth of it")
        for label, theirs in costs.items():
            times = ratio(ours, theirs)
            print(f"  {times.cpu_s:.2f} times the CPU and {times.megabytes:.2f} times the memory of {label}")

    def measure(self, label: str, *arguments: str) -> None:
        print(f"{label:<22} {once([*MIXSTEP, *arguments], self.scratch)}")

    def start(self) -> None:
        self.measure("demo")
        self.measure("--help", "--help")

    def fuzz(self) -> None:
        command = [*MIXSTEP, "fuzz", "--jobs", "1", "--no-dashboard", "--runs"]
        few, many = (once([*command, runs], self.scratch) for runs in ("100", "1000"))
        print(f"{'fuzz, 1,000 runs':<22} {many}; {many.cpu_s / few.cpu_s:.1f} times the CPU of a tenth of it")
        print(f"  {1000 / many.cpu_s:.0f} runs per second on one core")

    def sweep(self) -> None:
        scenario = {"mode": "timing", "workload": {"num_prompts": 20_000, "request_rate": 10, "output_len": [20, 300]}}
        scenario["sweep"] = {"grid": {"engine.max_num_seqs": [16, 32, 64, 128]}, "seeds": 12}
        command = [*MIXSTEP, "sweep", *self.arguments("sweep", scenario), "--jobs"]
        one, two = (once([*command, jobs], self.scratch) for jobs in "12")
        print(f"{'sweep, 48 runs':<22} {one}; two jobs are {one.wall_s / two.wall_s:.2f} times as fast")

    def plan(self) -> None:
        """Layouts and splits of DeepSeek-R1 on up to 64 GPUs, for real conversations."""
        scenario = {"mode": "timing", "hardware": "h200", "slo": {"ttft_ms": 5000}, "plan": {"max_gpus": 64}}
        scenario["engine"] = {"file": "vllm serve deepseek-ai/DeepSeek-R1 -tp 8 --enable-expert-parallel"}
        scenario["workload"] = {"trace": str(self.traces / "mooncake_conversation.jsonl"), "limit": 500}
        self.measure("plan, DeepSeek-R1", "plan", *self.arguments("plan", scenario), "--jobs", "2")

    def kernels(self) -> None:
        """With vLLM installed, its kernel in Triton's interpreter too."""
        kernel = f"{HERE.parent}/tests/kernels_with_features.py:tiled"
        self.measure("numpy kernel", "check-kernel", kernel)
        self.measure("with all features", "check-kernel", kernel, "--features", "all")
        if importlib.util.find_spec("vllm"):
            self.measure("vllm:unified --quick", "check-kernel", "vllm:unified", "--quick")

    def attention(self) -> None:
        subprocess.run([sys.executable, HERE / "attention.py"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("MIXSTEP_DATA", HERE / "../../shared/data")))
    parser.add_argument("--only", help=f"names from workloads.py, or {', '.join(COMMANDS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pages", action="store_true", help="let each run draw its page too")
    parser.add_argument("--release1", type=Path, help="a venv that has commit 1cc9959 installed")
    parser.add_argument("--aisimulate", type=Path, help="a venv that has aisimulate installed")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as for a user, the source is compiled only once
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        once(MIXSTEP, Path(scratch))
        for name in args.only.split(",") if args.only else [*bench.workloads, *COMMANDS]:
            if name in COMMANDS:
                getattr(bench, name)()
            else:
                bench.workload(name)


if __name__ == "__main__":
    main()
