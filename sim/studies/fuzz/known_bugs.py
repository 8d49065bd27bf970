"""Bugs that vLLM's own scheduler ships, which would hide those of a patch. `docs/vllm-bugs.md` reports them."""

from collections.abc import Callable
from typing import NamedTuple

from sim.scenario.schema import Engine
from sim.studies.fuzz.space import Space

_THRESHOLD = "engine.long_prefill_token_threshold"
_WHOLE_IMAGES = "engine.disable_chunked_mm_input"


class KnownBug(NamedTuple):
    settings: str  # in words
    keys: set[str]  # a user who fixes them all asks for the bug
    may_show: Callable[[Engine, int], bool]  # given the tokens of the largest image too


def _stale_cache(engine: Engine, largest_image: int) -> bool:
    return engine.scheduling_policy == "priority" and engine.enable_prefix_caching


def _padding_cut(engine: Engine, largest_image: int) -> bool:
    drafts = engine.speculation.num_speculative_tokens if engine.speculation else 0
    return 0 < engine.long_prefill_token_threshold <= drafts


def _image_over_threshold(engine: Engine, largest_image: int) -> bool:
    return engine.disable_chunked_mm_input and 0 < engine.long_prefill_token_threshold < largest_image


def _token_before_image(engine: Engine, largest_image: int) -> bool:
    has_draft_model = engine.speculation is not None and engine.speculation.method != "ngram"
    return engine.disable_chunked_mm_input and has_draft_model and largest_image > 0


_BUGS = (
    KnownBug("the priority policy with prefix caching", {"engine.scheduling_policy"}, _stale_cache),
    KnownBug(
        "a long-prefill threshold under a decode's rows",
        {_THRESHOLD, "engine.speculative_config.num_speculative_tokens"},
        _padding_cut,
    ),
    KnownBug("unchunked images over the long-prefill threshold", {_WHOLE_IMAGES, _THRESHOLD}, _image_over_threshold),
    KnownBug("unchunked images with MTP", {_WHOLE_IMAGES, "engine.speculative_config.method"}, _token_before_image),
)


def bugs_to_avoid(space: Space) -> list[KnownBug]:
    return [bug for bug in _BUGS if space.is_vllm_class and not bug.keys <= space.fixed.keys()]
