"""What a case may have beyond one engine and plain requests. Half of the cases have none of it."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from sim.io.documents import Document
from sim.studies.fuzz.requests import Edges
from sim.studies.fuzz.space import Space

Pick = Callable[[str, Sequence[Any]], Any]
_FIXES_REQUESTS = ("num_prompts", "limit", "input_len", "images_per_request")


class Features:
    def __init__(self, rng: random.Random, space: Space, pick: Pick) -> None:
        """`pick` gives the user's value for a key, or else draws one of the choices."""
        self._rng = rng
        self._space = space
        self._pick = pick
        self._has_any = rng.random() < 0.5
        self._is_numeric = space.fixed.get("mode") != "timing"
        self._has_tier = self._is_split = False

    def _has(self, share: float) -> bool:
        return self._has_any and self._rng.random() < share

    def _now_and_then(self, share: float, key: str, choices: Sequence[Any]) -> Any:
        return self._pick(key, choices) if self._has(share) else self._space.fixed.get(key)

    def draw_keys(self, edges: Edges) -> None:
        space = self._space
        if self._is_numeric:
            self._now_and_then(0.5, "numerics.model", ["embedded-hybrid"])
            self._now_and_then(0.2, "numerics.kv_cache_dtype", ["fp8", "int8"])
        if self._has(0.1):
            self._pick("cluster.replicas", [2])
            self._pick("cluster.router", ["session_aware", "least_loaded", "prefix_aware"])
        if not space.is_built_in:
            return
        # A copy of a few blocks takes from a tenth of a step to several steps.
        speeds = [float(f"{edges.block * space.token_gb / space.step_s * n:.3g}") for n in (1, 4, 30)]
        self._has_tier = bool(space.fixed.get("engine.kv_offloading_size"))
        if "engine.kv_offloading_size" not in space.fixed:
            self._has_tier = bool(self._now_and_then(0.5, "engine.kv_offloading_ratio", [0.5, 1, 4, 4]))
        if self._has_tier:
            self._pick("cluster.host_link_gb_s", speeds)
        self._is_split = bool(self._now_and_then(0.3, "cluster.prefill_replicas", [1, 2]))
        if self._is_split:
            self._pick("cluster.cards_per_node", [1])
            self._pick("cluster.network_gb_s", speeds)

    def add_to(self, requests: list[Document], edges: Edges) -> list[Document]:
        """Later turns, temperatures and aborts."""
        rng = self._rng
        fixed = self._space.fixed
        may_add = not any(f"workload.{name}" in fixed for name in _FIXES_REQUESTS)
        if edges.drafts and may_add and "workload.output_len" not in fixed and self._has(0.5):
            output_len = min(3 + edges.drafts, edges.longest - 1)  # beside decoders, vLLM pads this prefill
            requests.append({"input_len": 1, "output_len": output_len, "arrival_s": self._seconds(2.5), "priority": 0})
        if "workload.turns" in fixed or (may_add and self._has(0.8 if self._has_tier else 0.3)):
            requests = [turn for place, first in enumerate(requests) for turn in self._session(place, first, edges)]
        if self._is_numeric and "numerics.temperature" not in fixed and self._has(0.4):
            for request in requests:
                request["temperature"] = rng.choice([0, 0.3, 1.0, 2.0])
        may_abort = self._space.can_abort and "workload.abort_share" not in fixed
        if may_abort and self._has(0.7 if self._is_split else 0.3):
            self._add_aborts(requests, edges)
        if self._has_tier and may_abort and self._has(0.4):
            self._abort_returning_turns(requests)
        return requests

    def _abort_returning_turns(self, requests: list[Document]) -> None:
        """The last turn of each session is aborted early, when its blocks may be loading from host memory."""
        last_turns = {request["session"]: request for request in requests if "session" in request}
        for turn in last_turns.values():
            turn["abort_after_s"] = self._seconds(self._frontend_steps() + self._rng.choice([0.02, 0.02, 0.5]))
            if "think_time_s" in turn:  # long enough for others to push its blocks out
                turn["think_time_s"] = self._seconds(self._rng.uniform(20, 100))

    def _frontend_steps(self) -> float:
        return float(self._pick("frontend.latency_ms", [0]) or 0) / 1e3 / self._space.step_s

    def _add_aborts(self, requests: list[Document], edges: Edges) -> None:
        rng = self._rng
        frontend_steps = self._frontend_steps()
        for request in requests:
            if rng.random() < 0.35:
                whole_life = request["input_len"] / edges.chunk + request["output_len"]
                steps = rng.uniform(0, rng.choice([1, 3, whole_life]))
                request["abort_after_s"] = self._seconds(frontend_steps + steps)
        if self._is_split and rng.random() < 0.7:  # the longest prompt leaves its blocks to others that overtake it
            first, *others = sorted((r for r in requests if "session" not in r), key=lambda r: -r["input_len"]) or [{}]
            first |= {"arrival_s": 0, "abort_after_s": self._seconds(frontend_steps + 0.2)}
            for request in others:
                request["arrival_s"] = self._seconds(0.3)

    def _session(self, name: int, first: Document, edges: Edges) -> list[Document]:
        rng = self._rng
        fixed = self._space.fixed
        count = fixed.get("workload.turns", rng.choice([1, 2, 2, 3]) if name < 4 else 1)
        turns = [first | {"session": name}]
        for _ in range(1, rng.randint(*count) if isinstance(count, tuple) else count):
            history = turns[-1]["input_len"] + turns[-1]["output_len"]
            new = rng.choice([0, 1, 2, edges.block, -history % edges.block + 1])
            output = fixed.get("workload.output_len", rng.randint(1, 4 + 2 * edges.drafts))
            turn = {
                "input_len": history + new,
                "output_len": rng.randint(*output) if isinstance(output, tuple) else output,
            }
            if turn["input_len"] + turn["output_len"] > self._space.longest(edges.block, edges.drafts):
                break
            if "workload.think_time_s" not in fixed:
                turn["think_time_s"] = self._seconds(rng.choice([0, 0.5, 3, 20]))
            if rng.random() < 0.15:
                turn["history"] = rng.choice(["prompt", "none"])
            turns.append(turn | {"session": name, "priority": first["priority"]})
        return turns if len(turns) > 1 else [first]

    def _seconds(self, steps: float) -> float:
        return float(f"{steps * self._space.step_s:.3g}")
