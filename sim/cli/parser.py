"""Commands and their flags."""

import argparse
import difflib
import os
import re
from typing import Any

import sim
from sim.core.errors import suggest

_SHARED: dict[str, dict[str, Any]] = {
    "--set": {"action": "append", "default": [], "metavar": "KEY=VALUE", "help": "override a scenario key; may repeat"},
    "--out": {"metavar": "DIR", "help": "the folder for results (default: a new one under runs/)"},
    "--force": {"action": "store_true", "help": "replace finished results at --out"},
    "--no-dashboard": {"action": "store_true", "help": "do not write dashboard.html"},
    "--open": {"action": "store_true", "help": "open dashboard.html in a browser"},
    "--json": {"action": "store_true", "help": "print the result as one JSON document"},
    "--jobs": {"type": int, "metavar": "N", "help": "local processes (default: one per core)"},
    "--cluster": {"metavar": "ADDRESS", "help": "run on this Dask scheduler"},
}
_RESULTS = "--set --out --force --no-dashboard --open --json"


def _build() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="mixstep",
        description="Simulate an LLM serving engine whose tokens are real. With no command, runs a checked demo.",
        epilog="Exit status: 0 done and correct, 1 a correctness check failed, 2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"mixstep {sim.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, handler: str, flags: str, summary: str) -> argparse.ArgumentParser:
        """`handler` is MODULE:FUNCTION in this package, and `flags` names entries of `_SHARED`."""
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(handler=handler)
        for flag in flags.split():
            sub.add_argument(flag, **_SHARED[flag])
        return sub

    sub = command("run", "running:run", _RESULTS, "run one scenario (the default command)")
    sub.add_argument("scenario", nargs="?", help="a YAML, JSON or TOML file; with none, the demo")
    sub.add_argument("--show-step", type=_step, metavar="[REPLICA:]STEP", help="open the page at this step")
    sub.add_argument("--show-request", type=int, metavar="N", help="keep this request's steps, and open the page at it")
    sub = command("init", "starter:init", "--json", "print a commented scenario to start from")
    sub.add_argument("--schema", action="store_true", help="print the scenario's JSON Schema instead")
    sub = command("incident", "running:incident", _RESULTS, "run an incident before and after its fix")
    sub.add_argument(
        "name", help="stale_draft_cache, missing_qkv_offset, one_prefill_per_step or priority_preemption_stale_cache"
    )
    command("presets", "listing:presets", "--json", "list models and hardware")
    command("faults", "listing:faults", "--json", "list the faults that can be switched on")
    sub = command("explain", "debugging:explain", "--json", "say where a failed run first went wrong")
    sub.add_argument("run", help="a run folder")
    sub = command("shrink", "debugging:shrink", "--force --json", "find a small scenario that fails the same check")
    sub.add_argument("run", help="a failed run's folder")
    sub.add_argument("--out", required=True, metavar="FILE", help="the scenario to write")
    sub.add_argument("--seconds", type=float, default=120, help="stop looking after this long (default: 120)")
    sub.add_argument("--allow-code", action="store_true", help="load the Python file that the run's scenario names")
    sub = command("diagnose", "debugging:diagnose", "--set --json --jobs", "list known faults that give a symptom")
    sub.add_argument("scenario", help="a scenario like the deployment that shows the symptom")
    sub.add_argument(
        "--symptom", required=True, choices=("low-acceptance", "garbled", "stall", "leak"), help="what you observe"
    )
    sub = command("fuzz", "fuzzing:fuzz", f"{_RESULTS} --jobs --cluster", "run small checked scenarios until one fails")
    sub.add_argument("scenario", nargs="?", help="a scenario whose keys stay fixed; the rest are drawn at random")
    sub.add_argument(
        "--runs", type=int, default=1000, metavar="N", help="the number of scenarios to try (default: 1000)"
    )
    sub.add_argument("--seed", type=int, default=0, metavar="S", help="chooses the scenarios (default: 0)")
    sub = command("audit", "auditing:audit", _RESULTS, "replay an engine's recorded steps through the checks")
    sub.add_argument("steps", metavar="STEPS.jsonl", help="a recording, with one step per line")
    _serve_flags(command("serve", "serving:serve", _RESULTS, "serve the simulated engine over the OpenAI API"))
    _probe_flags(command("probe", "probing:probe", _RESULTS.removeprefix("--set "), "test and measure a live server"))
    _kernel_flags(
        command(
            "check-kernel",
            "kernels:check_kernel",
            "--force --no-dashboard --open --json --jobs",
            "test your own kernel",
        )
    )
    sub = command(
        "dashboard", "exporting:dashboard", "--force --open --json", "build the page for a run, a sweep or several runs"
    )
    sub.add_argument("runs", nargs="+", metavar="RUN", help="a result folder, or several run folders to compare")
    sub.add_argument("--out", metavar="PATH", help="an .html file or a folder (default: the run's own folder)")
    sub = command("perfetto", "exporting:perfetto", "--force --json", "export a run's steps as a Perfetto trace")
    sub.add_argument("run", help="a run folder")
    sub.add_argument("--out", metavar="FILE", help="default: perfetto.json in that folder")
    sub.add_argument("--allow-code", action="store_true", help="load the Python file that the run's scenario names")
    sub = command("sweep", "sweeping:sweep", f"{_RESULTS} --jobs --cluster", "run a grid; the same command resumes")
    sub.add_argument("scenario", help="a scenario with a sweep section")
    sub = command("plan", "planning:plan", f"{_RESULTS} --jobs --cluster", "find the cheapest way to meet an SLO")
    sub.add_argument("scenario", help="a scenario with a workload and an SLO")
    sub = command(
        "calibrate", "measuring:calibrate", "--set --force --json --jobs", "fit a cost profile to measurements"
    )
    sub.add_argument("--out", required=True, metavar="FILE", help="the profile to write")
    for fitting in (
        sub,
        command(
            "validate", "measuring:validate", f"{_RESULTS} --jobs --cluster", "score predictions against measurements"
        ),
    ):
        fitting.add_argument("scenario", help="the deployment that was measured")
        fitting.add_argument("data", nargs="+", help="benchmark results, sweep CSVs or folders with requests.jsonl")
    return parser, dict(commands.choices)


def _step(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(?:(\d{1,18}):)?(\d{1,18})", text)):
        raise argparse.ArgumentTypeError("give a step such as 120, or a replica and a step such as 3:120")
    return int(found[1] or 0), int(found[2])


def _serve_flags(sub: argparse.ArgumentParser) -> None:
    sub.add_argument("scenario", nargs="?", help="the engine to serve; its workload is not used")
    sub.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    sub.add_argument("--port", type=int, default=8000, metavar="P", help="the port; 0 picks a free one (default: 8000)")
    sub.add_argument("--api-key", metavar="KEY", help="require this key (default: $MIXSTEP_API_KEY, or none)")
    sub.add_argument("--served-model-name", metavar="NAME", help="default: the scenario's model")
    sub.add_argument(
        "--tokenizer", metavar="NAME", help="in timing mode, count tokens with this tokenizer (a folder or a hub name)"
    )
    sub.add_argument(
        "--metrics",
        choices=("vllm", "fastdeploy"),
        help="use this engine's metric names (default: chosen by the scheduler)",
    )
    sub.add_argument(
        "--max-requests", type=int, default=4096, metavar="N", help="the most requests open at once (default: 4096)"
    )


def _probe_flags(sub: argparse.ArgumentParser) -> None:
    sub.add_argument(
        "url", metavar="URL", help="an OpenAI-compatible server of your own, such as http://127.0.0.1:8000"
    )
    sub.add_argument("--model", metavar="NAME", help="default: the first that the server lists")
    sub.add_argument("--api-key", metavar="KEY", help="default: $OPENAI_API_KEY")
    sub.add_argument("--seed", type=int, default=0, metavar="S", help="chooses the prompts (default: 0)")
    sub.add_argument(
        "--max-concurrency", type=int, default=32, metavar="N", help="the most requests at once (default: 32)"
    )
    sub.add_argument(
        "--max-requests", type=int, default=1500, metavar="N", help="the most requests in total (default: 1500)"
    )
    sub.add_argument(
        "--max-tokens",
        type=int,
        default=400_000,
        metavar="N",
        help="the most input and output tokens in total (default: 400000)",
    )
    sub.add_argument(
        "--seconds",
        type=float,
        default=600,
        metavar="S",
        help="send no new request after this many seconds (default: 600)",
    )
    sub.add_argument("--timeout", type=float, default=60, metavar="S", help="seconds to wait for a token (default: 60)")
    sub.add_argument(
        "--max-model-len", type=int, metavar="N", help="the server's context length, if it does not report it"
    )
    sub.add_argument("--only", choices=("tokens", "latency"), help="only test the tokens, or only measure latency")
    sub.add_argument("--dry-run", action="store_true", help="say what would be sent, and stop")


def _kernel_flags(sub: argparse.ArgumentParser) -> None:
    def sizes(text: str) -> list[int]:
        return [int(size) for size in text.split(",")]

    sub.add_argument("kernel", metavar="FILE.py:FUNC", help="or module:FUNC, or a preset such as vllm:unified")
    sub.add_argument(
        "--op",
        choices=("attention", "cache_write", "fused"),
        default="attention",
        help="the operation that the kernel performs (default: attention)",
    )
    sub.add_argument(
        "--rope",
        choices=("halves", "interleaved"),
        default="halves",
        help="how RoPE pairs a head's dimensions (default: halves)",
    )
    sub.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), help="default: float32")
    sub.add_argument(
        "--convention",
        choices=("paddle", "flash-attn", "flashinfer", "flashinfer-hnd"),
        default="paddle",
        help="the kernel's arguments and cache layout (default: paddle)",
    )
    sub.add_argument(
        "--tensors",
        choices=("numpy", "torch", "paddle"),
        default="numpy",
        help="the tensor type that the kernel takes (default: numpy)",
    )
    sub.add_argument("--device", help="where torch or Paddle tensors go, such as cuda:0 or xpu:0")
    sub.add_argument("--head-sizes", type=sizes, metavar="64,128", help="only these; other cases are skipped")
    sub.add_argument("--block-sizes", type=sizes, metavar="16,64", help="only these; other cases are skipped")
    sub.add_argument("--case", action="append", metavar="ID", help="only this case; may repeat")
    sub.add_argument(
        "--timeout", type=float, metavar="S", help="seconds allowed per call (default: 10; for a preset, 300)"
    )
    sub.add_argument(
        "--features",
        action="append",
        metavar="NAME,NAME",
        help="optional features to test: keywords, mla, strided, big-pool, padding, wide-groups, all or none",
    )
    sub.add_argument("--quick", action="store_true", help="run only a small set of cases")
    sub.add_argument("--keep-going", action="store_true", help="run every case, and group the failures by cause")
    sub.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an extra keyword argument for the kernel; may repeat",
    )
    sub.add_argument(
        "--checkout", metavar="DIR", help="the source tree of a preset's kernel (default: the installed package)"
    )
    sub.add_argument(
        "--out",
        metavar="DIR",
        help="the folder for the page and reproducers (default: on a failure, a new one under runs/)",
    )


def _is_mistyped_command(word: str) -> bool:
    return word.replace("-", "").isalpha() and not word.startswith("-") and not os.path.exists(word)


def parse(argv: list[str]) -> argparse.Namespace:
    parser, commands = _build()
    if not argv or argv[0] not in (*commands, "-h", "--help", "--version"):
        if argv and _is_mistyped_command(argv[0]):
            parser.exit(2, f"error: '{argv[0]}' is neither a command nor a file. {suggest(argv[0], commands)}\n")
        argv = ["run", *argv]
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = re.findall(r"--[a-z-]+", commands[args.command].format_usage())
        hint = " A scenario key goes in --set KEY=VALUE, as in --set engine.max_num_seqs=64." if "set" in args else ""
        if nearest := difflib.get_close_matches(unknown[0], flags, 1, 0.75):
            hint = f" Did you mean {nearest[0]}?"
        parser.exit(
            2, f"error: unrecognized arguments: {' '.join(unknown)}.{hint} See mixstep {args.command} --help.\n"
        )
    return args
