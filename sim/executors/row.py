"""What the numeric worker keeps for one request."""

from dataclasses import dataclass, field

import numpy as np

from sim.core.evidence import Transcript
from sim.models import corpus
from sim.models.prompts import Prompts
from sim.workload.spec import RequestSpec, text_segments
from sim_kernels.arrays import Floats, Ints


@dataclass
class Row:
    """The worker counts for itself: a decode starts at `known - 1`, whatever the scheduler assumed."""

    index: int
    spec: RequestSpec
    tokens: Ints  # the prompt, all that was emitted, then the drafts
    positions: Ints  # [tokens, 3]
    known: int  # tokens that are not drafts
    transcript: Transcript
    temperature: float
    prefilled: int | None = None  # where its latest prefill chunk ended, since it was last admitted
    drafts: int = 0
    draft_logits: list[Floats] = field(default_factory=list)


def new_row(index: int, spec: RequestSpec, prompts: Prompts, k: int, temperature: float) -> Row:
    # The last round may run k tokens past the end, a step scheduled ahead k + 1 more, and its drafts k more.
    tokens = np.zeros(spec.input_len + spec.output_len + 3 * k + 2, np.int64)
    tokens[: spec.input_len] = prompt_tokens(spec, prompts)
    return Row(
        index, spec, tokens, request_positions(spec, len(tokens)), spec.input_len, Transcript(index), temperature
    )


def prompt_tokens(spec: RequestSpec, prompts: Prompts) -> list[int]:
    """The prompt, with a placeholder for each image cell."""
    if spec.token_ids and not spec.history_len:
        tokens = list(spec.token_ids)
    else:
        tokens = [token for segment in text_segments(spec) for token in prompts.text(*segment)]
    for image in spec.images:
        tokens[image.start : image.start] = [corpus.IMAGE_TOKEN] * image.tokens
    return tokens


def request_positions(spec: RequestSpec, length: int) -> Ints:
    """[length, 3]. Text is (p, p, p), an image cell (s, s + row, s + column), and what follows takes max + 1."""
    positions = np.arange(length)[:, None].repeat(3, 1)
    for image in spec.images:
        cells = positions[image.start : image.end]
        rows, columns = np.divmod(np.arange(image.tokens), image.columns)
        origin = cells[0, 0]
        cells[:] = origin + np.stack([0 * rows, rows, columns], 1)
        positions[image.end :] += cells.max() + 1 - (origin + image.tokens)
    return positions
