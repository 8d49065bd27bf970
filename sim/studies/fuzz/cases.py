"""Draws one small scenario: an engine with tight limits, and requests that press on them."""

import random
from collections.abc import Sequence
from typing import Any

from sim.io.documents import Document, Overrides
from sim.scenario import loading
from sim.studies.fuzz.features import Features
from sim.studies.fuzz.requests import Edges, RequestDraws, Shape
from sim.studies.fuzz.space import Space

_SPECULATION = "engine.speculative_config"
_POLICY = "engine.scheduling_policy"


class _Case:
    def __init__(self, rng: random.Random, space: Space) -> None:
        self._rng = rng
        self._space = space
        overtaking = 3 if space.fixed.get(_POLICY) == "priority" else 1
        shapes = [Shape.GROWING, Shape.MIXED] * 2 + [Shape.CROWD, Shape.SQUEEZE] + [Shape.OVERTAKING] * overtaking
        self._shape = rng.choice(shapes + [Shape.GALLERY] * space.takes_images)
        self._asynchronous = space.asynchronous
        self.drawn: Overrides = {}

    def _pick(self, key: str, choices: Sequence[Any]) -> Any:
        """The user's value for this key, or else one of the choices."""
        if key in self._space.fixed:
            return self._space.fixed[key]
        self.drawn[key] = value = self._rng.choice(choices)
        return value

    def draw(self) -> None:
        space = self._space
        self._pick("seed", range(1000))
        self._policy_and_caching()
        rules = "vllm" if space.is_vllm_class else None
        if space.is_built_in:
            rules = self._pick("engine.scheduler", ["vllm", "vllm", "fastdeploy", "fastdeploy", "sglang", "trtllm"])
            self._built_in_keys(rules)
        edges = self._edges(rules)
        features = Features(self._rng, space, self._pick)
        features.draw_keys(edges)
        lengths = [(spec.input_len, spec.output_len) for spec in space.requests]
        if not lengths:
            workload = RequestDraws(self._rng, space, self._shape, edges).workload()
            workload["requests"] = features.add_to(workload["requests"], edges)
            self.drawn |= {f"workload.{name}": value for name, value in workload.items()}
            lengths = [(request["input_len"], request["output_len"]) for request in workload["requests"]]
            if sizes := [size for request in workload["requests"] for size in request.get("image_tokens", ())]:
                self._pick("engine.encoder_cache_size", self._encoder_cache_sizes(max(sizes)))
        self._pool(edges, lengths)
        if space.is_vllm_class and self._shape is Shape.MIXED and not space.requests:
            self._whole_prompts(edges)

    def _encoder_cache_sizes(self, largest_image: int) -> list[int | None]:
        """In a large cache, only the step's budget holds the encoder back."""
        if self._shape is Shape.GALLERY:
            return [2 * largest_image, 8 * largest_image]
        return [None, None, largest_image, 2 * largest_image]

    def _policy_and_caching(self) -> None:
        space = self._space
        caching = [True] * 7 + [False]
        if space.is_built_in or space.is_vllm_class:  # a `sim.Scheduler` is not told of the policy
            needs_priorities = self._shape in (Shape.OVERTAKING, Shape.SQUEEZE)
            policy = self._pick(_POLICY, ["priority"] if needs_priorities else ["priority"] + ["fcfs"] * 5)
            if space.is_vllm_class and policy == "priority" and _POLICY not in space.fixed:
                caching = [False]  # the two together are a known bug, which would have the case drawn again
        self._pick("engine.enable_prefix_caching", caching)

    def _built_in_keys(self, rules: str) -> None:
        self._asynchronous = self._pick("engine.async_scheduling", [False, True])
        self._pick("engine.cudagraph_capture_sizes", [[], [], [4, 16]])
        self._pick("engine.max_prefills_per_step", [None, None, None, 1, 2])
        if rules == "fastdeploy":
            self._pick("engine.max_prefill_batch", [1, 3, 16])
            self._pick("engine.enc_dec_block_num", [1, 2])
            self._pick("engine.prealloc_dec_block_slot_num_threshold", [0, 2, 12])
        if rules == "trtllm":
            self._pick("engine.enable_chunked_prefill", [True])

    def _drafts(self) -> int:
        space = self._space
        if _SPECULATION in space.fixed or not (space.speculates or self._rng.random() < 0.55):
            return 0
        given = (key for key in space.fixed if key.startswith(f"{_SPECULATION}.accept"))
        drafts: int = self._pick(f"{_SPECULATION}.num_speculative_tokens", [1] if any(given) else [1, 2, 2, 3, 4])
        self._pick(f"{_SPECULATION}.method", ["mtp", "mtp", "mtp", "ngram"] if space.has_draft_head else ["ngram"])
        if space.fixed.get("mode") != "timing":
            self._pick("numerics.temperature", [0, 0.7, 0.7, 1.5])  # from most drafts accepted to few
        return drafts

    def _edges(self, rules: str | None) -> Edges:
        rng = self._rng
        drafts = self._drafts()
        block = self._pick("engine.block_size", [2, 4, 4, 4, 8, 16])
        if self._shape is Shape.OVERTAKING:  # chunks of a few blocks, with room for a short prompt beside them
            chunk = block * rng.choice([2, 3, 4]) + rng.choice([0, 0, 1])
            thresholds = [chunk]
            budgets = [chunk + block + rng.choice([0, 1, block]) + drafts]
            later_chunks = rng.choice([2, 2, 3]) + bool(self._asynchronous)  # which sees an arrival a step later
            longest = budgets[0] + chunk * later_chunks + 4
            slots = [2, 4, 4]
        elif self._shape in (Shape.SQUEEZE, Shape.GALLERY):  # two or three prompts advance in each step
            chunk = block * rng.choice([1, 2]) + drafts + rng.choice([0, 1])
            thresholds = [chunk]
            budgets = [chunk + 2 + drafts, 2 * chunk, 2 * chunk + 2 + drafts]
            longest = max(12, chunk * rng.randint(3, 6), 5 * chunk * (self._shape is Shape.GALLERY))
            slots = [4, 8]
        else:
            longest = max(12, block * rng.randint(3, 8) + 2 * drafts)
            thresholds = [2 * block, 3 * block + 1, max(3, block - 1)] + [0] * 6
            budgets = [max(4, longest // parts // block * block + more) for parts in (2, 3, 4) for more in (0, 1, 3)]
            budgets += [2 * longest] * 5 + [4, 6, 9] * (longest < 48)
            slots = [3, 4, 8, 16, 16] if self._shape is Shape.CROWD else [1, 2, 2, 3, 4, 4, 8, 8]

        fixed = self._space.fixed
        if blocks := fixed.get("engine.num_gpu_blocks_override"):
            spare = rng.choice([0, 1, 2]) * (blocks > 5)
            longest = (blocks - 1 - spare) * block - 2 * drafts
        longest = max(2, min(longest, self._space.longest(block, drafts)))
        fewest = max(1 + drafts, fixed.get("engine.max_num_seqs", 1))
        chunk = budget = self._pick("engine.max_num_batched_tokens", [max(fewest, size) for size in budgets])
        self._pick("engine.max_num_seqs", [min(budget, count) for count in slots])
        if rules == "vllm":
            threshold = self._pick("engine.long_prefill_token_threshold", thresholds)
            chunk = min(budget, threshold or budget)
            self._pick("engine.disable_chunked_mm_input", [False, False, True])
        return Edges(block, chunk, drafts, longest)

    def _whole_prompts(self, edges: Edges) -> None:
        """Now and then, no chunks, and the least budget with which vLLM then starts."""
        if not self._pick("engine.enable_chunked_prefill", [True, True, True, False]):
            self._pick("engine.long_prefill_token_threshold", [0])
            limit = self.drawn.get("engine.max_model_len") or self._space.fixed.get("engine.max_model_len")
            self._pick("engine.max_num_batched_tokens", [max(limit or edges.longest, 16)])

    def _pool(self, edges: Edges, lengths: list[tuple[int, int]]) -> None:
        """From room for just the longest request, through one block too few for all, to plenty."""
        block, _, drafts, _ = edges

        def blocks(tokens: int) -> int:
            return -(-tokens // block)

        totals = [prompt + output for prompt, output in lengths]
        limit = self._pick("engine.max_model_len", [max(totals) + more for more in (0, 0, 0, 1, drafts + 1, block)])
        longest = limit or max(totals) + 2 * drafts + 1
        # vLLM keeps one block aside, and every engine needs room for the last drafts.
        fewest = max(1 + blocks(longest), blocks(longest + 2 * drafts))
        for_all = 1 + sum(blocks(total - 1) for total in totals)
        if self._shape is Shape.OVERTAKING:  # the prompts fit, and the first block that a decoder wants does not
            for_prompts = 1 + sum(blocks(prompt + drafts) for prompt, _ in lengths)
            sizes = [for_prompts, for_prompts, for_prompts - 1, fewest + 1]
        elif self._shape is Shape.SQUEEZE:
            sizes = [fewest + 1, fewest + fewest // 4, fewest + fewest // 2]
        else:
            sizes = [fewest, fewest, fewest + 1, fewest + 2, (fewest + for_all) // 2, for_all - 1]
            sizes += [2 * for_all] * (self._shape in (Shape.MIXED, Shape.GALLERY))
        self._pick("engine.num_gpu_blocks_override", [max(fewest, size) for size in sizes])


def draw_case(rng: random.Random, space: Space) -> Document:
    case = _Case(rng, space)
    case.draw()
    drawn = {key: value for key, value in case.drawn.items() if key not in space.fixed or key == "workload.requests"}
    return loading.given_keys(loading.build(space.base, drawn, "scenario", "fuzz"))
