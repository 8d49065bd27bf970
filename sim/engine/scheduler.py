"""One scheduling pass, and what its step does to the requests. A plain object: it needs no SimPy environment."""

import heapq
from collections import deque
from collections.abc import Callable

from sim.engine.block_pool import BlockPool
from sim.engine.cohort import Cohort
from sim.engine.encoder_cache import EncoderCache
from sim.engine.policies import Policy
from sim.engine.request import Batch, Chunk, Limit, Request
from sim.workload.spec import Image

_new = tuple.__new__  # builds a named tuple in half the time
_NONE, _BUDGET = Limit.NONE, Limit.BUDGET  # and these spare an enum look-up at each step
_LONE_PREEMPTIONS = 4  # in a row, after which a request can never advance


class Scheduler:
    """Running requests are the cohort's members and then `running`, in order of admission."""

    def __init__(self, policy: Policy, pool: BlockPool, encoder: EncoderCache, cohort: Cohort | None) -> None:
        self.policy, self.pool, self.encoder, self.cohort = policy, pool, encoder, cohort
        self.arrived: deque[Request] = deque()
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_slots = list(range(policy.slots))
        self.step = 0
        self.reserve_prompts = False  # a prefill replica allocates a whole prompt at admission
        self.in_transit: list[Request] = []  # hold blocks here while their KV is on another replica or a link
        self._decode_charge = 1 + policy.k * policy.charges_drafts
        self._lone_preemptions = 0

        # The pass in progress.
        self._budget = 0
        self._prefills: list[Chunk] = []
        self._image_prefills = 0
        self._preempted: list[Request] = []
        self._limit = Limit.NONE

    def schedule(self, now_ns: int) -> Batch | None:
        """The next step, or None if nothing can run."""
        self._preempted = []
        while self._lone_preemptions < _LONE_PREEMPTIONS:
            before = len(self._preempted)
            self._budget, self._prefills, self._image_prefills = self.policy.budget, [], 0
            self._limit = _NONE
            if self.arrived:
                self._take_in()
            together = self._serve_cohort(self.cohort, now_ns) if self.cohort else 0
            decodes = self._serve_running() if self.running else ()
            if len(self._preempted) > before:
                self._limit = Limit.KV
            elif self.waiting:
                self._admit(now_ns)
            if together or decodes or self._prefills:
                if self.arrived and not self._limit:
                    self._limit = Limit.PREFILL_LIMIT if self.free_slots else Limit.SLOTS
                images = self._images_to_encode() if self._image_prefills else ()
                prefills, preempted = tuple(self._prefills), tuple(self._preempted)
                return _new(Batch, (self.step, prefills, decodes, together, images, preempted, self._limit))
            if len(self._preempted) == before:
                break
            self._lone_preemptions += not self.in_transit
        return None

    def _take_in(self) -> None:
        count = self.policy.intake(len(self.free_slots), len(self.waiting), self.running)
        while count and self.arrived:
            self.waiting.append(self.arrived.popleft())
            count -= 1

    def _serve_cohort(self, cohort: Cohort, now_ns: int) -> int:
        """Serve as one the leading decoders that the walk below would serve in full, one by one."""
        running, charge = self.running, self._decode_charge
        while running and (head := running[0]).computed >= head.prefill_end:
            in_step = head.last_token_ns == now_ns and head.drafts == self.policy.k
            if not in_step or (cohort.size + 1) * charge > self._budget:
                break
            cohort.join(running.pop(0))
        while cohort.size and (due := cohort.blocks_due()):
            if due <= self.pool.available:
                self.pool.available -= due
                cohort.held += due
                break
            running.insert(0, request := cohort.withdraw_last())
            request.last_token_ns = now_ns
        self._budget -= cohort.size * charge
        return cohort.size

    def _serve_running(self) -> tuple[Chunk, ...]:
        policy, decodes = self.policy, []
        for request in self.running:  # preemption shortens the list from its end
            if self._budget <= 0:
                self._limit = _BUDGET
                break
            start = request.computed
            if start >= request.prefill_end:
                rows = min(1 + request.drafts, self._budget) if policy.charges_drafts else 1 + request.drafts
                if not self._allocate(request, policy.decode_blocks(request.blocks, start), start + rows):
                    break
                decodes.append(Chunk(request, start, rows, True))
                self._budget -= rows if policy.charges_drafts else 1
            elif rows := self._size_chunk(request, start):
                if not self._allocate(request, policy.prefill_blocks(request, start + rows), start + rows):
                    break
                self._add_prefill(request, rows)
        return tuple(decodes)

    def _size_chunk(self, request: Request, start: int) -> int:
        """The request's next chunk, with references to its images taken. 0 if a limit keeps it out."""
        if len(self._prefills) >= self.policy.max_prefills:
            self._limit = Limit.PREFILL_LIMIT
            return 0
        if not (rows := self.policy.chunk(request, start, self._budget, self.encoder)):
            self._limit = Limit.ENCODER_CACHE
        elif request.spec.images and (images := request.images_in(start, rows)):
            if self._image_prefills >= self.policy.max_image_prefills:
                self._limit = Limit.PREFILL_LIMIT
                return 0
            self.encoder.hold(request, images)
        return rows

    def _add_prefill(self, request: Request, rows: int) -> None:
        start = request.computed
        last = start + rows == request.prefill_end
        self._prefills.append(_new(Chunk, (request, start, rows, last)))
        self._budget -= rows
        if self._budget <= 0 and not last:
            self._limit = _BUDGET
        if request.spec.images and request.images_in(start, rows):
            self._image_prefills += 1

    def _images_to_encode(self) -> tuple[Image, ...]:
        return self.encoder.admit(image for c in self._prefills for image in c.request.images_in(c.start, c.rows))

    def _alone(self, others_running: int) -> bool:
        return not others_running and not (self.cohort and self.cohort.size)

    def _allocate(self, request: Request, blocks: int, end: int) -> bool:
        """Grow a running request, preempting from the back. False if it was itself preempted."""
        pool = self.pool
        while blocks - request.blocks > pool.available:
            if self._alone(len(self.running) - 1) and blocks > (least := self.policy.least_blocks(request, end)):
                blocks = least
            elif self._preempt_last() is request:
                return False
        pool.grow(request, blocks)
        return True

    def _preempt_last(self) -> Request:
        request = self.running.pop()
        self.vacate(request)
        self.pool.release(request)
        request.computed = request.drafts = 0
        request.prefill_end = request.spec.input_len + request.generated
        request.preemptions += 1
        self.waiting.appendleft(request)
        self._preempted.append(request)
        return request

    def _admit(self, now_ns: int) -> None:
        policy, pool = self.policy, self.pool
        while self.waiting:
            if not self.free_slots or self._budget <= 0:
                self._limit = _BUDGET if self.free_slots else Limit.SLOTS
                return
            request = self.waiting[0]
            hit = revived = 0
            if pool.caching and (request.spans or request.preemptions):
                hit, revived = pool.match(request, policy.most_hit_blocks(request))
            start = hit * policy.block_size
            if not (rows := self._size_chunk(request, start)):
                return
            blocks = policy.prefill_blocks(request, start + rows)
            must_fit = policy.admission_blocks(request, start + rows)
            if self.reserve_prompts:
                blocks = must_fit = max(blocks, self._reservation(request))
            room = pool.available - revived + hit
            if must_fit > room and self._alone(len(self.running) + len(self.in_transit)):
                blocks = must_fit = policy.least_blocks(request, start + rows)
            if must_fit > room:
                self.encoder.refuse(request)
                self._limit = Limit.KV
                return
            self.running.append(self.waiting.popleft())
            request.slot = heapq.heappop(self.free_slots)
            if hit:
                pool.attach(request, hit)
            pool.grow(request, blocks)
            request.computed = start
            if not request.preemptions:
                request.scheduled_ns, request.cached_tokens = now_ns, start
            self._add_prefill(request, rows)

    def _reservation(self, request: Request) -> int:
        blocks = self.policy.blocks_for(request.spec.input_len) + self.policy.config.enc_dec_block_num
        return min(blocks, self.pool.total)

    def reserve(self, request: Request) -> bool:
        """Set aside a slot and blocks, if they are free, for a prompt that another replica will compute."""
        if self.waiting or not self.free_slots or self._reservation(request) > self.pool.available:
            return False
        request.slot = heapq.heappop(self.free_slots)
        self.pool.grow(request, self._reservation(request))
        self.in_transit.append(request)
        return True

    def commit(
        self, batch: Batch, steps: int, accepted: Callable[[Chunk], int], drafted: Callable[[Request], int]
    ) -> list[Request]:
        """Apply a step's results, or those of `steps` of the cohort alone. Returns the requests that finish."""
        self.step += steps
        finished = []
        if batch.cohort and (cohort := self.cohort):
            if steps > 1 and (due := cohort.blocks_due(steps)):
                self.pool.available -= due
                cohort.held += due
            finished = cohort.advance(steps)
            self._lone_preemptions = 0
        emitted = done = False
        for chunk in batch.decodes:
            request = chunk.request
            tokens = min(1 + accepted(chunk), request.target - request.generated)
            request.computed += tokens
            request.generated += tokens
            request.rounds += 1
            request.drafts = drafted(request)
            emitted, done = True, done or request.generated == request.target
        for request, _, rows, samples in batch.prefills:
            request.computed += rows
            if request.spans and self.pool.caching:
                self.pool.publish(request)
            if request.spec.images:
                self.encoder.passed(request)
            if samples:
                request.generated += 1
                request.drafts = drafted(request)
                emitted, done = True, done or request.generated == request.target
        if emitted:
            self._lone_preemptions = 0
        if done:
            finished += [request for request in self.running if request.generated == request.target]
            self.running = [request for request in self.running if request.generated < request.target]
        return finished

    def vacate(self, request: Request) -> None:
        """Free the slot and image references of a request that no longer runs. Its blocks go separately."""
        heapq.heappush(self.free_slots, request.slot)
        if request.spec.images:
            self.encoder.drop(request)
