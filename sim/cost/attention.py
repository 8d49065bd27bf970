"""The time of attention over all layers, as straight lines in the keys that are read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import floor

from sim.core.protocols import Length
from sim.core.records import Chunk
from sim.cost.deployment import Deployment
from sim.cost.hardware import Coefficients
from sim.cost.shape import Cache

_SHARE_BITS = 16  # shares are whole numbers, so that a number and an array give equal results


class Reach:
    """The keys that a query reads, averaged over layers by what a key costs in each."""

    def __init__(self, ns_per_token: Mapping[Cache, float]) -> None:
        total = sum(ns_per_token.values())
        by_limit: Counter[tuple[int, bool]] = Counter()
        for cache, ns in ns_per_token.items():
            if limit := cache.window or cache.top_k * cache.tokens_per_entry:
                by_limit[limit, cache.chunked] += round(ns / total * 2**_SHARE_BITS)
        self._limits = [(limit, chunked, share) for (limit, chunked), share in by_limit.items()]
        self.is_limited = bool(self._limits)

    def at(self, context: Length) -> Length:
        keys = context
        for limit, chunked, share in self._limits:
            unread = context - context % limit if chunked else (context - limit) * (context > limit)
            keys = keys - (unread * share >> _SHARE_BITS)
        return keys

    def mean(self, start: int, rows: int) -> float:
        """Over the rows of a chunk."""
        end = start + rows
        keys: float = start + (rows + 1) // 2
        for limit, chunked, share in self._limits:
            unread = _unread_before(end, limit, chunked) - _unread_before(start, limit, chunked)
            keys -= unread / rows * share / 2**_SHARE_BITS
        return keys


def _unread_before(end: int, limit: int, chunked: bool) -> float:
    """Pairs of a query before `end` and an earlier key that it does not read."""
    if not chunked:
        return max(0, end - limit) ** 2 / 2
    chunks, rest = divmod(end, limit)
    return (end**2 - chunks * limit**2 - rest**2) / 2


class AttentionTimes:
    def __init__(self, deployment: Deployment, coefficients: Coefficients, flops: float, query_tile: int) -> None:
        """`flops` is in operations a nanosecond."""
        self._deployment = deployment
        self._flops = flops
        self._query_tile = query_tile
        self._full_rows = 1 + deployment.draft_tokens
        efficiency = coefficients.kv_efficiency if deployment.kv_bytes >= 2 else coefficients.kv_8bit_efficiency
        self._bandwidth = deployment.hardware.bandwidth_gb_s * efficiency

        base: Counter[Cache] = Counter()
        state_bytes = 0.0
        for placed, count in deployment.layers.items():
            for cache in placed.layer.caches:
                base[cache] += count
            for state in placed.layer.states:
                state_bytes += count * state.bytes_per_request(deployment.tp, deployment.plain.weight_bytes)
        draft = deployment.draft_layer.layer.caches
        self._decode_caches = base + Counter(draft * deployment.draft_forwards)
        prefill_caches = base + Counter(draft * deployment.has_draft_layer)
        # A step reads a request's state once, and writes it for each row, since a draft may be rejected.
        self._state_ns = state_bytes / (deployment.hardware.bandwidth_gb_s * coefficients.kv_efficiency)

        steady = self._decode_ns(self._decode_caches, self._full_rows, mixed=False)
        self.decode_reach = Reach(steady)
        self._steady_ns = sum(steady.values())
        self._mixed_ns = sum(self._decode_ns(self._decode_caches, self._full_rows, mixed=True).values())
        self.draft_share = 1 - sum(self._decode_ns(base, self._full_rows, mixed=False).values()) / self._steady_ns

        pairs = {cache: n * self._pair_ns(cache, cache.prefill_width) for cache, n in prefill_caches.items()}
        self._prefill_reach = Reach(pairs)
        self._prefill_pair_ns = sum(pairs.values())
        self._prefill_read_ns = sum(n * self._read_ns(cache) for cache, n in prefill_caches.items())

    def _read_ns(self, cache: Cache) -> float:
        return cache.bytes_per_token(self._deployment.tp, self._deployment.kv_bytes) / self._bandwidth

    def _pair_ns(self, cache: Cache, width: int) -> float:
        ranks = 1 if cache.copied else self._deployment.tp
        return 2 * width / ranks / cache.tokens_per_entry / self._flops

    def _decode_ns(self, caches: Mapping[Cache, int], rows: float, mixed: bool) -> dict[Cache, float]:
        """For one token of a decoder's context."""
        if mixed or rows > 1:
            rows = max(rows, self._query_tile)
        return {
            cache: layers * max(self._read_ns(cache), rows * self._pair_ns(cache, cache.decode_width))
            for cache, layers in caches.items()
        }

    def steady_ns(self, fixed_ns: int, decoders: int, contexts: Sequence[int]) -> list[int]:
        """Durations of steps in which `decoders` read `contexts` keys in all, and nothing else runs."""
        slope = self._steady_ns
        fixed_ns += floor(self._state_ns * decoders * (1 + self._full_rows))
        return [fixed_ns + floor(slope * context) for context in contexts]

    def step_ns(self, decoders: int, rows: int, context: int, prefills: Sequence[Chunk]) -> tuple[int, int]:
        """Attention for decoders, and for prefill chunks."""
        if rows == decoders * self._full_rows:
            slope = self._mixed_ns if prefills else self._steady_ns
        else:
            slope = sum(self._decode_ns(self._decode_caches, rows / decoders, bool(prefills)).values())
        decode_ns = floor(slope * context)
        prefill_ns = 0.0
        for chunk in prefills:
            keys = self._prefill_reach.mean(chunk.start, chunk.rows)
            prefill_ns += keys * (chunk.rows * self._prefill_pair_ns + self._prefill_read_ns)
        if self._state_ns:
            decode_ns += floor(self._state_ns * (decoders + rows))
            prefill_ns += 2 * self._state_ns * len(prefills)
        return decode_ns, floor(prefill_ns)
