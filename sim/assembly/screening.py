"""Rejects the requests that can never run."""

import sys
from collections.abc import Sequence

from sim.assembly.setup import Setup
from sim.core.errors import InputError
from sim.workload.progress import RequestProgress


def screen(setup: Setup, requests: Sequence[RequestProgress]) -> None:
    model = setup.deployment.model
    limit = setup.settings("both").max_model_len
    prefill = setup.settings("prefill")  # the same engines, unless `cluster.prefill` says otherwise
    on_prefill = " on the prefill replicas" if setup.prefill else ""
    whole_prompts = not prefill.enable_chunked_prefill and not setup.classes.any_scheduler
    budget = prefill.max_num_batched_tokens if whole_prompts else sys.maxsize
    for request in requests:
        spec = request.spec
        if not spec.output_len:
            request.reason = "it asks for no output tokens"
        elif not spec.input_len:
            request.reason = "its prompt is empty"
        elif spec.input_len + spec.output_len > limit:
            request.reason = f"its prompt and output exceed max_model_len ({limit:,})"
        elif spec.input_len + 1 > prefill.max_model_len:
            request.reason = f"its prompt and first token exceed max_model_len ({prefill.max_model_len:,}){on_prefill}"
        elif spec.input_len > budget:
            request.reason = (
                f"its prompt exceeds max_num_batched_tokens ({budget:,}), and enable_chunked_prefill is off{on_prefill}"
            )
        elif spec.turn and spec.turn.previous is not None and requests[spec.turn.previous].reason:
            request.follow_failed(requests[spec.turn.previous])
        if spec.images and model.vision is None:
            raise InputError(
                f"model: the workload has images, and {model.name} has no vision tower. "
                "Serve one that has, such as Qwen2.5-VL-7B-Instruct or ERNIE-4.5-VL-28B-A3B."
            )
