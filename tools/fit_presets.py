"""Fit the shipped coefficients to public data, and write `sim/cost/presets/coefficients.yaml`.

python tools/fit_presets.py PATH/TO/data/measured

The H100 is fitted to whole-engine sweeps. The two RTX cards are fitted to kernel tables alone, so the per-request
runs on them stay held out.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import sim
from sim import files
from sim.cost.hardware import Coefficients, Profile
from sim.cost.shape import PRESETS
from sim.search.calibrate import calibrate
from sim.search.measurements import read_measurements
from sim.setup import resolve

KERNEL_COEFFICIENTS = [
    "bandwidth_efficiency",
    "kv_efficiency",
    "compute_efficiency",
    "attention_efficiency",
    "layer_us",
]
# Decoders, their mean context, and a prefill chunk.
STEPS = [(n, c, chunk) for n in (1, 8, 32, 128) for c in (512, 2048) for chunk in (0, 0, 128, 512, 1900)]
PCIE = {"link_efficiency": 1.0, "all_reduce_us": 20.0}  # as LLMServingSim assumes; no measurement fixes them


def step_times(setup) -> np.ndarray:
    cost = setup.cost
    return np.array(
        [
            cost.by_tokens(n + chunk).total
            + cost.by_rows(n).total
            + sum(cost.attention_ns(n, n, n * context, [(256, chunk)] * bool(chunk)))
            for n, context, chunk in STEPS
        ]
    )


def fit_to_tables(card: str, folder: Path) -> dict:
    scenario = sim.load(overrides={"hardware": card, "mode": "timing", "engine.scheduler": "vllm"})

    def profile(values) -> Profile:
        return Profile(coefficients=Coefficients(**dict(zip(KERNEL_COEFFICIENTS, values))), host_time_hidden=True)

    start = np.array([getattr(Coefficients(), name) for name in KERNEL_COEFFICIENTS])
    measured = step_times(resolve(scenario.model_copy(update={"profile": str(folder)}), profile(start)))
    fit = least_squares(
        lambda values: np.log(step_times(resolve(scenario, profile(values))) / measured),
        start,
        bounds=([0.1] * 4 + [0], [1.0] * 4 + [100]),
        diff_step=1e-3,
        x_scale=start,
    )
    print(card, "median error on the tables' steps:", np.median(np.abs(fit.fun)))
    return {
        "fitted_to": f"kernel tables of Llama-3.1-8B on {card} under vLLM 0.19",
        "coefficients": {name: round(float(value), 3) for name, value in zip(KERNEL_COEFFICIENTS, fit.x)} | PCIE,
        "host_time_hidden": True,
        "tpot_error": 0.10,
        "ttft_error": 0.25,
    }


def main() -> None:
    data, scenario = Path(sys.argv[1]).resolve(), sim.load()
    profile, report = calibrate(
        scenario, read_measurements(scenario, [data / "vllm_sweeps.csv"]), None, from_defaults=True
    )
    print("h100 fitted", report["fitted"]["median_error"], "held out", report["held_out"]["median_error"])
    fits = {"h100": profile.model_dump(include={"coefficients", "unfixed", "tpot_error", "ttft_error"})}
    fits["h100"]["fitted_to"] = "75 vLLM runs of Llama-3.1-70B and Qwen3-32B on h100"
    fits |= {
        card: fit_to_tables(card, data / "op_profiles" / f"{card}_llama8b_tp1") for card in ("rtx4090", "rtxpro6000")
    }
    files.write_whole(PRESETS / "coefficients.yaml", f"# Written by tools/fit_presets.py.\n{files.to_yaml(fits)}")


if __name__ == "__main__":
    main()
