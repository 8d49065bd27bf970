"""The result files of vLLM's, SGLang's and FastDeploy's serving benchmarks."""

import json
import math
from pathlib import Path

from sim.core import limits
from sim.core.errors import InputError, log
from sim.cost.hardware import load_hardware
from sim.cost.model_config import choose_model
from sim.io import files
from sim.io.documents import Document, Overrides
from sim.scenario import loading
from sim.scenario.engine_file import read_engine
from sim.scenario.schema import Scenario
from sim.studies.calibration.measurement import Measurement, acceptance_keys, keys_set, positive, unless_set
from sim.studies.calibration.sglang_servers import sglang_servers

_FIGURES = {name: name for name in ("mean_ttft_ms", "p99_ttft_ms", "mean_tpot_ms", "mean_e2el_ms")}
_FIGURES["mean_e2e_latency_ms"] = "mean_e2el_ms"  # SGLang's name
_FASTDEPLOY_KEYS = ("infer_input_lens", "reasoning_lens", "mean_s_ttft_ms")
_SGLANG_BACKENDS = {"vllm": "vllm", "trt": "trtllm"}  # its client measures these too
_INFINITE = (math.inf, "inf", "Inf", "INF", "Infinity")
_EVEN_GAPS = 1e9  # the largest `workload.burstiness`
UNKNOWN_SPREAD = 1 / 9  # of lengths around their mean: the usual scripts draw from 80% to 100% of a length


def benchmark_results(scenario: Scenario, path: Path) -> list[Measurement]:
    results = _documents(path)
    measurements = []
    for number, result in enumerate(results, 1):
        is_alone = len(results) == 1
        where = str(path) if is_alone else f"{path}, result {number}"
        try:
            figures = _figures(result, where)
            workload = _load(result, where) | _requests(result, where, path if is_alone else None)
            overrides = {"workload": workload} | deployment_of(scenario, result, where)
            ttfts = [1e3 * seconds for seconds in result.get("ttfts") or [] if _is_positive(seconds)]
        except InputError:
            raise
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InputError(f"{where}: a value is not what a benchmark writes ({error}). Fix it.") from None
        label = path.stem if is_alone else f"{path.stem} #{number}"
        measurements.append(Measurement(label, "", overrides, figures, ttfts))
    return measurements


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and value > 0


def _documents(path: Path) -> list[Document]:
    """One result, a list of them, or several that were appended to one file."""
    text = files.read_text(path, limits.JSON_BYTES)
    decoder = json.JSONDecoder()
    results = []
    end = 0
    while (start := _next_value(text, end)) is not None:
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: {error.msg}. Fix the JSON there.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}: the JSON is too deep or too long. Give a benchmark's result file.") from None
        results += [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
    return results


def _next_value(text: str, start: int) -> int | None:
    """Text between the results, such as a title, is passed over."""
    brace = text.find("{", start)
    if brace < 0:
        return None
    before = text[start:brace].rstrip()
    return start + len(before) - 1 if before.endswith("[") else brace


def _figures(result: Document, where: str) -> dict[str, float]:
    if result.get("completed") == 0:
        raise InputError(f"{where}: none of its requests succeeded. Run the benchmark again.")
    given = {theirs: ours for theirs, ours in _FIGURES.items() if result.get(theirs)}
    if not given:
        raise InputError(f"{where}: has no mean_ttft_ms or mean_tpot_ms. Give a benchmark's result file.")
    failed = result.get("failed") or sum(map(bool, result.get("errors") or []))
    if failed:
        log.warning(f"{where}: {int(failed):,} requests failed. They are left out, though they may have taken time.")
    if result.get("total_input_vision_tokens"):
        log.warning(f"{where}: its images are simulated as text of the same length, with no vision tower.")
    return {ours: positive(result[theirs], f"{where}: {theirs}") for theirs, ours in given.items()}


def _load(result: Document, where: str) -> Document:
    clients = result.get("max_concurrency")
    load: Document = {"max_concurrency": round(positive(clients, f"{where}: max_concurrency")) if clients else None}
    if result.get("start_times"):
        return load
    rate = result.get("request_rate") or math.inf
    if rate == "trace" or result.get("ramp_up_strategy"):
        raise InputError(
            f"{where}: its rate varied, and it has no start times to replay. Measure at a fixed rate, or with "
            "vllm bench serve --save-detailed."
        )
    if rate in _INFINITE:
        return load
    burstiness = result.get("burstiness") or 1
    load["burstiness"] = _EVEN_GAPS if burstiness in _INFINITE else positive(burstiness, f"{where}: burstiness")
    return load | {"request_rate": positive(rate, f"{where}: request_rate")}


def _requests(result: Document, where: str, own_file: Path | None) -> Document:
    """Its own requests if it lists them, or else ones of its mean lengths."""
    prompts = result.get("infer_input_lens") or result.get("input_lens")  # FastDeploy's `input_lens` are cached tokens
    outputs = result.get("output_lens")
    if not prompts or not outputs:
        return _mean_lengths(result, where)
    if not any(prompts):
        raise InputError(f"{where}: its prompt lengths are all 0. Measure again with stream_options.include_usage on.")
    if "infer_input_lens" in result and len(outputs) < len(prompts):  # --drop-ratio cut the outputs at both ends
        return _mean_lengths(result, where)
    if own_file:
        return {"trace": str(own_file.absolute())}
    starts = result.get("start_times")
    if not starts and result.get("request_rate") not in (None, *_INFINITE):
        return _mean_lengths(result, where)  # listed requests cannot take their times from a rate
    starts = starts or [0] * len(outputs)
    if not len(prompts) == len(outputs) == len(starts):
        raise InputError(f"{where}: input_lens, output_lens and start_times should be lists of one length.")
    served = [(prompt, output, start) for prompt, output, start in zip(prompts, outputs, starts) if output]
    first = min(start for _, _, start in served)
    listed = [{"input_len": prompt, "output_len": output, "arrival_s": at - first} for prompt, output, at in served]
    return {"requests": listed}


def _mean_lengths(result: Document, where: str) -> Document:
    count = positive(result.get("completed"), f"{where}: completed")
    workload: Document = {"num_prompts": round(count)}
    for side in ("input", "output"):
        total = positive(result.get(f"total_{side}_tokens"), f"{where}: total_{side}_tokens")
        mean = max(1, round(total / count))
        spread = 0 if total % count == 0 else int(UNKNOWN_SPREAD * mean)
        if str(result.get("dataset_name")).startswith("random") and result.get("random_range_ratio") is not None:
            longest = positive(result.get(f"random_{side}_len"), f"{where}: random_{side}_len")
            ratio = result["random_range_ratio"]  # SGLang draws from this share of that length, up to all of it
            share = 0 if ratio in (0, "0", "0.0") else positive(ratio, f"{where}: random_range_ratio")
            spread = min(mean - 1, round(longest * (1 - share) / 2))
        workload[f"{side}_len"] = [mean - spread, mean + spread] if spread > 0 else mean
    return workload


def deployment_of(scenario: Scenario, result: Document, where: str) -> Overrides:
    """What the result says of the server. It yields to the scenario."""
    given = keys_set(scenario)
    suggested: Overrides = {"engine.scheduler": _scheduler(scenario, result)}
    is_described = scenario.engine.file or scenario.cluster.prefill_replicas
    if not is_described and (servers := sglang_servers(result.get("server_info"), where)):
        suggested = unless_set(given, suggested | servers)
        scenario = loading.override(scenario, suggested)
    overrides: Overrides = {}
    if isinstance(named := result.get("model_id"), str) and not read_engine(scenario.engine).model:
        own_model = scenario.model if "model" in scenario.model_fields_set else None
        overrides["model"], quantization = choose_model(own_model, named, where)
        if quantization:
            suggested["engine.quantization"] = quantization
    if rates := result.get("spec_decode_per_position_acceptance_rates"):
        suggested |= acceptance_keys(scenario, "acceptance", rates, where)
    elif length := result.get("accept_length") or result.get("spec_decode_acceptance_length"):
        suggested |= acceptance_keys(scenario, "acceptance_length", positive(length, f"{where}: accept_length"), where)
    return overrides | unless_set(given, suggested)


def _scheduler(scenario: Scenario, result: Document) -> str:
    if any(key in result for key in _FASTDEPLOY_KEYS) or load_hardware(scenario.hardware).xpu:
        return "fastdeploy"
    if "mean_e2e_latency_ms" in result:
        return _SGLANG_BACKENDS.get(str(result.get("backend")).partition("-")[0], "sglang")
    return str(result["backend"]) if result.get("backend") in ("sglang", "fastdeploy") else "vllm"
