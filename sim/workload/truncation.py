"""Outputs cut to fit an engine's longest request, as FastDeploy cuts them."""

from dataclasses import replace

from sim.workload.build import Requests


def truncate_outputs(workload: Requests, max_model_len: int, notes: list[str]) -> Requests:
    """A copy, since the points of a sweep share a workload. A prompt that leaves no room is still to be rejected."""
    specs = list(workload.specs)
    too_long = [index for index, spec in enumerate(specs) if 0 < spec.input_len < max_model_len < spec.total_len]
    for index in too_long:
        specs[index] = replace(specs[index], output_len=max_model_len - specs[index].input_len)
    if too_long:
        notes.append(f"Outputs cut to fit max_model_len ({max_model_len:,}): {len(too_long):,} of {len(specs):,}.")
    return replace(workload, specs=specs)
