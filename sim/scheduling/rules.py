"""Where engines' schedulers differ. `builtin.py` has the pass that they share, and `engines/` each one's rules."""

import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sim.core.protocols import Length
from sim.core.records import Chunk, Image, images_in
from sim.core.settings import EngineSettings
from sim.kv.encoder_cache import EncoderCache
from sim.kv.pool import PoolRules
from sim.scheduling.policy import Victim
from sim.scheduling.state import RequestState

Running = Callable[[], Sequence[RequestState]]
"""Lists the running requests. That takes time, so it is called only by a rule that needs them."""


class Admission(NamedTuple):
    """A waiting request, and those that it would join."""

    state: RequestState
    prefills: Sequence[Chunk]  # in this batch so far
    num_running: int
    running: Running
    available: int  # blocks. A rule may skip a sum over the running requests if a bound on it fits.


class Rules:
    """The default of each rule. An engine's subclass overrides those in which it differs."""

    prefill_first = False  # a batch holds prefills or decodes, and prefills go first
    caches_when_scheduled = False  # else a chunk's blocks are cached when its step has ended
    waits_for_images = False  # a chunk may have to stop at an image, and admission then looks past its request
    pads_admissions = False  # a one-token prefill beside decoders gets a decode's rows
    reserving = False  # `with_reserve` applies now
    reads_blocks = False  # `with_reserve` reads how many blocks the running requests hold
    needs_after_steps = False  # `after_steps` must be called for every step
    steady = True  # a decode step in which nobody finishes cannot let a waiting request in
    requeues_at_back = False  # a preempted request waits behind the others
    victim: Victim | None = None  # None is the latest admission
    stride = 1  # blocks that a decoder adds at a time

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.block_size = settings.block_size
        self.decode_slots = 1 + settings.num_speculative_tokens + settings.lookahead_slots  # KV slots a step writes
        self.headroom = self.decode_slots  # KV slots that a decoder must hold past its step's start
        self.longest_chunk = sys.maxsize  # the most rows for one request, unless it is alone
        # Draft KV at i depends on token i + 1.
        self.pool_rules = PoolRules(
            key_lookahead=int(settings.draft_model), side_blocks=settings.side_blocks, host_blocks=settings.host_blocks
        )
        # From a table's length to all the request's blocks, side blocks included. `int` is the fastest identity.
        self.footprint: Callable[[int], int] = settings.side_blocks.footprint if settings.side_blocks else int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def least_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """Enough for the slots that a step writes for this chunk, and no more."""
        if start >= state.prefill_end:
            return self.blocks_for(min(start + self.decode_slots, state.length_limit))
        samples = start + rows >= state.prefill_end
        return self.blocks_for(min(start + rows + self.settings.lookahead_slots * samples, state.length_limit))

    # Admission.

    def intake(self, free_slots: int, waiting: int) -> int:
        """How many arrivals may move to the waiting queue before a pass."""
        return sys.maxsize

    def admission_blocks(self, state: RequestState, blocks: int) -> int:
        """What must fit for the request to be admitted, if its first chunk holds `blocks`."""
        return blocks

    def with_reserve(self, blocks: int, admission: Admission) -> int:
        """`blocks`, which the new request needs, plus the room that is kept for the running requests."""
        return blocks

    # Prefill.

    def chunk(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        """Tokens to prefill from `start`, or 0 to wait. A later step's `budget` may be as high as `largest`."""
        return min(state.prefill_end - start, budget)

    def hold_images(self, state: RequestState, start: int, rows: int, encoder: EncoderCache) -> Image | None:
        """Take references to a chunk's images. Returns the first for which there is no room."""
        for image in images_in(state.request.images, start, rows):
            encoder.hold(state.index, image)
        return None

    def prefill_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """Blocks to hold for this chunk."""
        return self.least_blocks(state, start, rows)

    def whole_blocks(self, state: RequestState, start: int, budget: int, largest: int) -> int:
        """A chunk that ends with the prompt or with a block, where a step's budget allows either."""
        left = state.prefill_end - start
        if left <= budget or largest < self.block_size:
            return min(left, budget)
        return budget - budget % self.block_size

    # Decode.

    def charge(self, decode_rows: int) -> int:
        """What a decoder takes from the token budget."""
        return decode_rows

    def decode_blocks(self, held: int | Length, start: Length) -> Length:
        """Blocks that a decoder with a full draft wants, if more than it holds."""
        stride_slots = self.stride * self.block_size
        strides = (start + (self.headroom + stride_slots - 1 - held * self.block_size)) // stride_slots
        blocks: Length = strides * self.stride + held
        return blocks

    def steps_until_short(self, held: Length, start: Length) -> Length:
        """The number of one-token steps after which a decoder that has enough blocks now needs more."""
        return held * self.block_size - self.headroom - start + 1

    def decoder_blocks(self, state: RequestState, start: int, rows: int) -> int:
        """Like `decode_blocks`, for one chunk of a decoder whose draft may be shorter."""
        return self.decode_blocks(state.allocation.num_blocks, start)

    def always_drafts_in_full(self, state: RequestState) -> bool:
        """Whether no rule will ever cut this decoder's draft, given the budget."""
        return True

    # Preemption.

    def reusable_tokens(self, state: RequestState) -> int:
        """What stays cached of a request that finishes or is preempted."""
        return state.computed

    def after_preemption(self, running: Running) -> None:
        """A pass has preempted. `running` lists the requests that still run."""

    def after_steps(self, steps: int, prefilled: bool, allocated: bool) -> None:
        """Equal steps were scheduled. `allocated` says that they changed some request's blocks."""
