"""An engine's settings, resolved once. Nothing here is optional."""

import functools
import math
import sys
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Literal

from sim.core.protocols import Length

Role = Literal["both", "prefill", "decode"]
_PARTS_PER_BLOCK = 1024  # fractions of a side block are counted in whole parts, so that sums are exact


@dataclass(frozen=True)
class SideBlocks:
    """Blocks that a request holds beside its block table, for layers with a window and for recurrent state."""

    windows: tuple[tuple[int, int], ...] = ()  # each window's length in blocks, and its parts per table block
    state: int = 0  # blocks of recurrent state per request

    @classmethod
    def of(cls, windows: Iterable[tuple[int, float]], state: int) -> "SideBlocks":
        return cls(tuple((blocks, math.ceil(per_block * _PARTS_PER_BLOCK)) for blocks, per_block in windows), state)

    def __bool__(self) -> bool:
        return bool(self.windows or self.state)

    @property
    def per_block(self) -> float:
        """Side blocks per table block, for a request that is shorter than every window."""
        return sum(parts for _, parts in self.windows) / _PARTS_PER_BLOCK

    def footprint(self, table_blocks: Length) -> Length:
        """All the blocks of a request whose table is this long. Takes a number or an array."""
        parts = table_blocks * 0 + _PARTS_PER_BLOCK - 1  # so that the division rounds up
        for window, parts_per_block in self.windows:
            in_window = table_blocks - (table_blocks - window) * (table_blocks > window)  # min(), for arrays too
            parts = parts + parts_per_block * in_window
        return table_blocks + parts // _PARTS_PER_BLOCK + self.state * (table_blocks > 0)

    def longest_table(self, blocks: int) -> int:
        """The length of the longest block table whose footprint fits in this many blocks."""
        if not self or blocks <= 0:
            return blocks
        return bisect_right(range(blocks + 1), blocks, key=self.footprint) - 1


@dataclass(frozen=True)
class SchedulerConfig:
    """The limits that every scheduler must keep to."""

    block_size: int
    num_blocks: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_speculative_tokens: int
    lookahead_slots: int  # KV slots that the draft may write past a step's last row
    enable_prefix_caching: bool


@dataclass(frozen=True)
class EngineSettings(SchedulerConfig):
    """All that one role's engines need. A limit that the scenario leaves open is `sys.maxsize`."""

    rules: Literal["fastdeploy", "vllm", "sglang", "trtllm"]
    draft_model: bool  # drafts come from a layer with KV of its own
    role: Role = "both"
    depth: int = 1  # batches in flight
    pipeline_stages: int = 1
    max_prefill_batch: int = 3
    recv_interval: int = 1  # decode steps between looks for arrivals
    max_prefills_per_step: int = sys.maxsize
    max_mm_prefills_per_step: int = sys.maxsize
    long_prefill_token_threshold: int = sys.maxsize
    disable_chunked_mm_input: bool = False
    enc_dec_block_num: int = 2
    prealloc_dec_block_slot_num_threshold: int = 12
    encoder_cache_size: int = sys.maxsize
    enable_chunked_prefill: bool = True
    enable_output_caching: bool = True
    max_model_len: int = sys.maxsize
    side_blocks: SideBlocks = SideBlocks()
    host_blocks: int = 0  # that the CPU tier holds

    @functools.cached_property
    def longest_table(self) -> int:
        """The blocks in the table of a request that has the pool to itself."""
        return self.side_blocks.longest_table(self.num_blocks)

    @property
    def runs_ahead(self) -> bool:
        """A decoder is scheduled again before its token is known."""
        return self.depth > self.pipeline_stages

    def length_limit(self, total_len: int) -> int:
        """The length past which no draft of such a request is scheduled or written. Only vLLM clips them."""
        if self.rules != "vllm":
            return sys.maxsize
        without_null_block = (self.longest_table - 1) * self.block_size
        return without_null_block if total_len <= without_null_block < self.max_model_len else self.max_model_len

    def for_users(self) -> SchedulerConfig:
        """The settings that a user's scheduler may read."""
        return SchedulerConfig(**{field.name: getattr(self, field.name) for field in fields(SchedulerConfig)})

    def tokens_to_generate(self, output_len: int) -> int:
        """A prefill replica makes only a request's first token."""
        return 1 if self.role == "prefill" else output_len
