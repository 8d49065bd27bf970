"""Which steps replay a CUDA graph, and to what size they are padded."""

from dataclasses import dataclass

from sim.scenario.schema import Engine

_VLLM_MIXED_TOKENS = 512  # its piecewise graphs hold prefills too, up to this size


@dataclass(frozen=True)
class Graphs:
    enabled: bool
    sizes: tuple[int, ...]  # in rising order. With none, every decode step has a graph of its own size.
    mixed_tokens: int  # the largest step with a prefill that has a graph

    @classmethod
    def of(cls, engine: Engine) -> "Graphs":
        sizes = () if engine.enforce_eager else tuple(sorted(engine.cudagraph_capture_sizes))
        mixed_tokens = max(sizes, default=_VLLM_MIXED_TOKENS) if engine.scheduler == "vllm" else 0
        return cls(not engine.enforce_eager, sizes, mixed_tokens)

    def padded(self, tokens: int) -> int:
        return next((size for size in self.sizes if size >= tokens), tokens)

    def replays(self, tokens: int, has_prefill: bool) -> bool:
        if has_prefill:
            return self.enabled and tokens <= self.mixed_tokens
        return self.enabled and (not self.sizes or tokens <= self.sizes[-1])
