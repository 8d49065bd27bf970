"""The time of attention over all layers, as straight lines in the keys that are read."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from math import floor
from typing import NamedTuple

import numpy as np

from sim.core.protocols import Length
from sim.core.records import Chunk
from sim.cost.coefficients import Coefficients
from sim.cost.deployment import Deployment
from sim.cost.products import plain_peak
from sim.cost.shape import Cache
from sim.cost.terms import Meter, Times, no_time

_SHARE_BITS = 16  # shares are whole numbers, so that a number and an array give equal results
_SPARSE_HEAD_TILE = 64  # sparse MLA kernels pad a rank's query heads to this many


class Slopes(NamedTuple):
    """Attention's time in nanoseconds, where every layer reads every key."""

    steady: float  # for each key that decoders read
    mixed: float  # the same, beside a prefill
    prefill_pair: float  # for each query and key
    prefill_read: float  # for each key


class Reach:
    """The keys that a query reads, averaged over layers by what a key costs in each."""

    def __init__(self, per_token: Mapping[Cache, Times]) -> None:
        ns_per_token = {cache: float(times.sum()) for cache, times in per_token.items()}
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


def _total(by_cache: Mapping[Cache, Times]) -> Times:
    return sum(by_cache.values(), no_time())


class AttentionTimes:
    def __init__(self, deployment: Deployment, coefficients: Coefficients, query_tile: int) -> None:
        self._deployment = deployment
        self._meter = Meter(coefficients)
        self._query_tile = query_tile
        self._full_rows = 1 + deployment.draft_tokens
        self._slope = functools.lru_cache(1024)(self._new_slope)

        base: Counter[Cache] = Counter()
        state_bytes = 0.0
        for placed, count in deployment.layers.items():
            for cache in placed.layer.caches:
                base[cache] += count
            for state in placed.layer.states:
                state_bytes += count * state.bytes_per_request(deployment.tp, deployment.plain.weight_bytes)
        draft = deployment.draft_layer.layer.caches
        self._decode_caches = base + Counter(draft * deployment.draft_forwards)
        prefill_caches = base + Counter(draft) if deployment.has_draft_layer else base
        # A step reads a request's state once, and writes it for each row, since a draft may be rejected.
        self._state = state_bytes / deployment.hardware.bandwidth_gb_s * self._meter.slowed("kv_efficiency")
        self._state_ns = float(self._state.sum())

        steady = self._decode(self._decode_caches, self._full_rows, mixed=False)
        self.decode_reach = Reach(steady)
        self._steady_ns = self._slope(self._full_rows, False)
        self._mixed_ns = self._slope(self._full_rows, True)
        without_draft = _total(self._decode(base, self._full_rows, mixed=False))
        self.draft_share = 1 - float(without_draft.sum()) / self._steady_ns

        pairs = {cache: n * self._pair(cache, cache.prefill_width) for cache, n in prefill_caches.items()}
        self._prefill_reach = Reach(pairs)
        self._prefill_pair = _total(pairs)
        self._prefill_read = _total({cache: n * self._read(cache) for cache, n in prefill_caches.items()})
        self._prefill_pair_ns = float(self._prefill_pair.sum())
        self._prefill_read_ns = float(self._prefill_read.sum())

    def _read(self, cache: Cache) -> Times:
        """Reading one token's KV in one layer."""
        deployment = self._deployment
        efficiencies = ["latent_kv_efficiency"] if cache.is_latent else []
        efficiencies.append("kv_efficiency" if deployment.kv_bytes >= 2 else "kv_8bit_efficiency")
        at_peak_ns = cache.bytes_per_token(deployment.tp, deployment.kv_bytes) / deployment.hardware.bandwidth_gb_s
        return at_peak_ns * self._meter.slowed(*efficiencies)

    def _pair(self, cache: Cache, width: int) -> Times:
        """The arithmetic for one query and one key in one layer."""
        deployment = self._deployment
        ranks: float = 1 if cache.copied else deployment.tp
        if cache.top_k and cache.is_latent:
            ranks = min(ranks, width / (2 * cache.width) / _SPARSE_HEAD_TILE)
        efficiencies = ["sparse_attention_efficiency"] if cache.top_k else []
        if deployment.kv_bytes < 2:
            efficiencies.append("attention_8bit_efficiency")
        at_peak_ns = 2 * width / ranks / cache.tokens_per_entry / plain_peak(deployment)
        return at_peak_ns * self._meter.slowed(*efficiencies, "attention_efficiency")

    def _decode(self, caches: Mapping[Cache, int], rows: float, mixed: bool) -> dict[Cache, Times]:
        """For one token of a decoder's context: the slower of reading it and computing with it."""
        if mixed or rows > 1:
            rows = max(rows, self._query_tile)
        return {
            cache: layers * max(self._read(cache), rows * self._pair(cache, cache.decode_width), key=np.sum)
            for cache, layers in caches.items()
        }

    def _new_slope(self, rows: float, mixed: bool) -> float:
        return float(_total(self._decode(self._decode_caches, rows, mixed)).sum())

    def slopes(self) -> Slopes | None:
        """None if some layer skips keys or keeps a recurrent state."""
        if self.decode_reach.is_limited or self._prefill_reach.is_limited or self._state_ns:
            return None
        return Slopes(self._steady_ns, self._mixed_ns, self._prefill_pair_ns, self._prefill_read_ns)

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
            slope = self._slope(rows / decoders, bool(prefills))
        decode_ns = floor(slope * context)
        prefill_ns = 0.0
        for chunk in prefills:
            keys = self._prefill_reach.mean(chunk.start, chunk.rows)
            prefill_ns += keys * (chunk.rows * self._prefill_pair_ns + self._prefill_read_ns)
        if self._state_ns:
            decode_ns += floor(self._state_ns * (decoders + rows))
            prefill_ns += 2 * self._state_ns * len(prefills)
        return decode_ns, floor(prefill_ns)

    def step(self, decoders: int, rows: int, context: int, prefills: Sequence[Chunk]) -> Times:
        """The sum of `step_ns`, by coefficient."""
        total = (decoders + rows + 2 * len(prefills)) * self._state
        if decoders:
            total += context * _total(self._decode(self._decode_caches, rows / decoders, bool(prefills)))
        for chunk in prefills:
            keys = self._prefill_reach.mean(chunk.start, chunk.rows)
            total += keys * (chunk.rows * self._prefill_pair + self._prefill_read)
        return total
