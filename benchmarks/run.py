"""Speed and memory, against baselines measured in the same run.

python benchmarks/run.py [--data DIR] [--only NAME,...] [--repeats N] [--release1 VENV] [--aisimulate VENV]
"""

import argparse
import csv
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from meter import Cost, quickest, side_by_side

HERE = Path(__file__).parent
_STEPPING = """
import sim
from sim.assembly.setup import resolve
from sim.assembly.simulation import Simulation
Simulation(resolve(sim.load("s.json")), stepwise=True).run()
"""


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.traces = args, scratch, args.data.resolve() / "traces"

    def measure(self, label: str, command: list, repeats: int | None = None) -> Cost:
        cost = quickest(command, self.scratch, repeats or self.args.repeats)
        print(f"{label:<26} {cost}", flush=True)
        return cost

    def ours(self, label: str, scenario: dict, *command: str, repeats: int | None = None, beside: bool = True) -> Cost:
        """With `beside`, release 1 runs the same scenario, if its venv was given."""
        (self.scratch / "s.json").write_text(json.dumps(scenario))
        arguments = ["-m", "sim", *command, "s.json", "--force", "--no-dashboard", "--json"]
        ours = [sys.executable, *arguments, "--out", label]
        cost = self.measure(label, ours, repeats)
        if beside and self.args.release1:
            theirs = [self.args.release1.absolute() / "bin/python", *arguments, "--out", f"{label}, release 1"]
            cpu, memory = side_by_side(ours, theirs, self.scratch, repeats or self.args.repeats)
            print(f"  beside release 1, {cpu:.2f} times its CPU and {memory:.2f} times its memory", flush=True)
        return cost

    def azure(self) -> None:
        cut = self.scratch / "azure_cut.csv"
        with (self.traces / "azure_conv.csv").open() as source, cut.open("w") as target:
            header, *rows = csv.reader(source)
            csv.writer(target).writerows(
                [header, *([at, min(int(prompt), 4096), output] for at, prompt, output in rows)]
            )
        engine = {"scheduler": "vllm", "max_num_batched_tokens": 512, "max_num_seqs": 128}
        scenario = {"mode": "timing", "hardware": "a100", "engine": engine, "workload": {"trace": str(cut)}}
        plain = self.ours("azure", scenario)
        self.ours(
            "azure, default engine", {"mode": "timing", "workload": {"trace": str(self.traces / "azure_conv.csv")}}
        )
        drafted = self.ours(
            "azure, 3 drafts", scenario | {"engine": engine | {"speculative_config": {"num_speculative_tokens": 3}}}
        )
        print(f"  drafts take {drafted.cpu_s / plain.cpu_s:.2f} times as long")
        if self.args.aisimulate:
            peer = self.aisimulate(cut)
            print(f"  AISimulate takes {peer.cpu_s / plain.cpu_s:.2f} times as long")

    def aisimulate(self, trace: Path) -> Cost:
        """The same requests in Mooncake's format, on the same model, card and limits."""
        with trace.open() as source, (self.scratch / "peer.jsonl").open("w") as target:
            for n, (at, prompt, output) in enumerate(rows := list(csv.reader(source))[1:]):
                ms = (datetime.fromisoformat(at) - datetime.fromisoformat(rows[0][0])).total_seconds() * 1e3
                ids = list(range(8 * n, 8 * n + -(-int(prompt) // 512)))
                row = {"timestamp": ms, "input_length": int(prompt), "output_length": int(output), "hash_ids": ids}
                print(json.dumps(row), file=target)
        engine = {"mode": "aggregated", "model": "meta-llama/Meta-Llama-3.1-8B", "hardware": "a100_sxm"}
        worker = {"scheduler": {"max_batched_tokens": 512, "max_sequences": 128}}
        config = {
            "traffic": {"source": {"type": "trace", "paths": ["peer.jsonl"]}, "load": {"type": "trace_timestamps"}},
            "engine": engine | {"backend": "vllm", "workers": {"aggregated": worker}},
        }
        (self.scratch / "peer.yaml").write_text(json.dumps(config))
        flags = ["--config", "peer.yaml", "--output-dir", "peer", "--overwrite"]
        return self.measure(
            "azure, AISimulate", [self.args.aisimulate.absolute() / "bin/aisimulate", "predict", *flags]
        )

    def mooncake(self) -> None:
        scenario = {"mode": "timing", "workload": {"trace": str(self.traces / "mooncake_conversation.jsonl")}}
        scenario["cluster"] = {"replicas": 8, "router": "prefix_aware"}
        small, large = (
            self.ours(f"mooncake, block {size}", scenario | {"engine": {"scheduler": "vllm", "block_size": size}})
            for size in (16, 512)
        )
        print(f"  block 16 takes {small.cpu_s / large.cpu_s:.2f} times as long")

    def tier(self) -> None:
        scenario = {"mode": "timing", "workload": {"trace": str(self.traces / "mooncake_conversation.jsonl")}}
        scenario["cluster"] = {"replicas": 8, "router": "prefix_aware"}
        (self.scratch / "s.json").write_text(json.dumps(scenario | {"engine": {"scheduler": "vllm"}}))
        run = [sys.executable, "-m", "sim", "s.json", "--force", "--no-dashboard", "--out"]
        with_tier = [*run, "tier", "--set", "engine.kv_offloading_size=1000"]
        cpu, _ = side_by_side(with_tier, [*run, "no tier"], self.scratch, self.args.repeats)
        print(f"mooncake with a CPU tier takes {cpu:.2f} times the CPU")

    def reasoning(self) -> None:
        """Release 1 runs out of memory on this, so the baseline is taking every step."""
        workload = {"num_prompts": 1000, "input_len": [100, 500], "output_len": [1000, 4000]}
        scenario = {"mode": "timing", "engine": {"scheduler": "vllm"}, "workload": workload}
        skipping = self.ours("long outputs", scenario, beside=False)
        stepping = self.measure("long outputs, stepping", [sys.executable, "-c", _STEPPING], repeats=1)
        print(f"  fast-forwarding takes {skipping.cpu_s / stepping.cpu_s:.2f} times as long")

    def scaling(self) -> None:
        for name, rate in (("steady", 10), ("overloaded", 1000)):
            workload = {"request_rate": rate, "input_len": [100, 1000], "output_len": [20, 300]}
            scenario = {"mode": "timing", "engine": {"scheduler": "vllm", "max_num_seqs": 128}}
            few, many = (
                self.ours(f"{name}, {count:,}", scenario | {"workload": workload | {"num_prompts": count}}, repeats=1)
                for count in ((100_000, 1_000_000) if rate > 10 else (20_000, 200_000))
            )
            print(f"  ten times the requests take {many.cpu_s / few.cpu_s:.1f} times as long")

    def numeric(self) -> None:
        workload = {"trace": str(self.traces / "azure_conv.csv"), "limit": 200}
        self.ours("200 azure, checked", {"engine": {"speculative_config": {}}, "workload": workload})
        self.measure("demo", [sys.executable, "-m", "sim"])
        self.measure("--help", [sys.executable, "-m", "sim", "--help"])

    def sweep(self) -> None:
        scenario = {"mode": "timing", "workload": {"num_prompts": 20_000, "request_rate": 10, "output_len": [20, 300]}}
        scenario["sweep"] = {"grid": {"engine.max_num_seqs": [16, 32, 64, 128]}, "seeds": 12}
        one, two = (
            self.ours(f"sweep, {jobs} jobs", scenario, "sweep", "--jobs", jobs, repeats=1, beside=False)
            for jobs in "12"
        )
        print(f"  two jobs are {one.wall_s / two.wall_s:.2f} times as fast")

    def plan(self) -> None:
        """Layouts and splits of DeepSeek-R1 on up to 64 GPUs, for real conversations."""
        scenario = {"mode": "timing", "hardware": "h200", "slo": {"ttft_ms": 5000}, "plan": {"max_gpus": 64}}
        scenario["engine"] = {"file": "vllm serve deepseek-ai/DeepSeek-R1 -tp 8 --enable-expert-parallel"}
        scenario["workload"] = {"trace": str(self.traces / "mooncake_conversation.jsonl"), "limit": 500}
        self.ours("plan, DeepSeek-R1", scenario, "plan", "--jobs", "2", repeats=1, beside=False)

    def kernels(self) -> None:
        """With vLLM installed, its kernel in Triton's interpreter too. Memory is that of the largest process."""
        command = [sys.executable, "-m", "sim", "check-kernel"]
        kernel = f"{HERE.resolve().parent}/tests/kernels_with_features.py:tiled"
        self.measure("numpy kernel", [*command, kernel])
        self.measure("numpy kernel, all features", [*command, kernel, "--features", "all"])
        if importlib.util.find_spec("vllm"):
            self.measure("vllm:unified --quick", [*command, "vllm:unified", "--quick"], repeats=1)

    def attention(self) -> None:
        subprocess.run([sys.executable, HERE / "attention.py"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("MIXSTEP_DATA", HERE / "../../shared/data")))
    parser.add_argument("--only", default="azure,mooncake,tier,reasoning,scaling,numeric,sweep,plan,kernels,attention")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--release1", type=Path, help="a venv that has commit 1cc9959 installed")
    parser.add_argument("--aisimulate", type=Path, help="a venv that has aisimulate installed")
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # as for a user, the source is compiled only once
    subprocess.run(
        [sys.executable, "-c", "import sim.cli.running, sim.assembly.numeric_run, sim.results.record"], check=True
    )
    with tempfile.TemporaryDirectory() as folder:
        for benchmark in arguments.only.split(","):
            getattr(Bench(arguments, Path(folder)), benchmark)()
