"""A request's prompt, worked out from the workload alone. The executor and the prefix keys have their own code."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np

from sim.models import corpus
from sim.models.prompts import Prompts
from sim.workload.spec import RequestSpec, output_segment, text_segments
from sim_kernels.arrays import Ints


def reference_prompt(spec: RequestSpec, prompts: Prompts) -> Ints:
    is_text = np.ones(spec.input_len, bool)
    for image in spec.images:
        is_text[image.start : image.end] = False
    is_given = spec.token_ids and not spec.history_len
    pieces = [spec.token_ids] if is_given else [prompts.text(*segment) for segment in text_segments(spec)]
    prompt = np.full(spec.input_len, corpus.IMAGE_TOKEN)
    prompt[is_text] = np.concatenate(pieces) if pieces else []
    return prompt


def shared_tokens(spec_of: Callable[[int], RequestSpec], first: int, second: int) -> int:
    """How many leading positions of two requests hold the same text and images. A later turn shares an output."""
    a, b = spec_of(first), spec_of(second)
    shared = _shared_text(a, b, first, second)
    for image, other in zip_longest(a.images, b.images):
        start = min(one.start for one in (image, other) if one)
        if start > shared:
            break
        if image != other:
            return int(start)
        shared += image.tokens
    return shared


def _shared_text(a: RequestSpec, b: RequestSpec, first: int, second: int) -> int:
    """It compares what `reference_prompt` builds on. Only prefix keys make segments of a prompt given as tokens."""
    if (a.token_ids or b.token_ids) and not (a.history_len or b.history_len):
        same = [token == other for token, other in zip(a.token_ids, b.token_ids)]
        return [*same, False].index(False)
    shared = 0
    one = [*text_segments(a), output_segment(first, a.output_len)]
    other = [*text_segments(b), output_segment(second, b.output_len)]
    for (name, length), (other_name, other_length) in zip(one, other):
        if name == other_name:
            shared += min(length, other_length)
        if (name, length) != (other_name, other_length):
            break
    return shared
