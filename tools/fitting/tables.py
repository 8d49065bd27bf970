"""Fits the two RTX cards to kernel tables alone, so that the per-request runs on them stay held out."""

from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

import sim
from sim.assembly.setup import resolve
from sim.cost.coefficients import Coefficients, Profile
from sim.cost.tables import Tables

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


TABLES = {
    "rtxpro6000": [
        ("llama8b_tp1", "Llama-3.1-8B", 1),
        ("qwen3-32b_tp2", "Qwen3-32B", 2),
        ("qwen3-30b-a3b_tp1", "Qwen3-30B-A3B", 1),
    ],
    "rtx4090": [("llama8b_tp1", "Llama-3.1-8B", 1)],
}


def step_times(setup) -> np.ndarray:
    """For each step: its attention, and the rest. Fitting both keeps one from standing in for the other."""
    cost = setup.cost
    times = []
    for decoders, context, chunk in STEPS:
        prefills = [sim.Chunk(request=0, slot=0, start=256, rows=chunk, block_tables=())] if chunk else []
        attention_ns = sum(cost.attention_ns(decoders, decoders, decoders * context, prefills))
        times.append((attention_ns, cost.by_tokens(decoders + chunk).total + cost.by_rows(decoders).total))
    return np.array(times)


def fit_to_tables(card: str, data: Path, fixed: dict) -> dict:
    names = [name for name in KERNEL_COEFFICIENTS if name not in fixed]
    common = {"hardware": card, "mode": "timing", "engine.scheduler": "vllm"}
    folders = [data / "op_profiles" / f"{card}_{name}" for name, _, _ in TABLES[card]]
    scenarios = [sim.load(None, common | {"model": m, "engine.tensor_parallel_size": tp}) for _, m, tp in TABLES[card]]

    def times(values, sources) -> np.ndarray:
        profile = Profile(coefficients=Coefficients(**dict(zip(names, values)), **fixed), host_time_hidden=True)
        setups = [resolve(s.model_copy(update={"profile": source}), profile) for s, source in zip(scenarios, sources)]
        return np.vstack([step_times(setup) for setup in setups])

    start = np.array([getattr(Coefficients(), name) for name in names])
    measured = times(start, map(str, folders))
    fit = least_squares(
        lambda values: ((times(values, [None] * len(folders)) - measured) / measured.sum(1)[:, None]).ravel(),
        start,
        bounds=(0.1, [1.0 if name.endswith("efficiency") else 100 for name in names]),
        diff_step=1e-3,
        x_scale=start,
    )
    return {
        "fitted_to": f"vLLM 0.19 kernel tables on {card}",
        "schedulers": ["vllm"],
        "coefficients": {name: round(float(value), 3) for name, value in zip(names, fit.x)} | fixed,
        "host_time_hidden": True,
        "context_skew": Tables(folders[0]).skew(1),
        "tpot_error": 0.10,  # allowances, not fits: see docs/accuracy.md
        "ttft_error": 0.25,
    }


def rtx_profiles(data: Path) -> dict[str, dict]:
    pro = fit_to_tables("rtxpro6000", data, PCIE)
    # One model cannot tell a layer's overhead from the time to read its weights.
    geforce = fit_to_tables("rtx4090", data, PCIE | {"layer_us": pro["coefficients"]["layer_us"]})
    return {"rtxpro6000": pro, "rtx4090": geforce}
