"""What must hold of the scheduler at every step, whatever the tokens. Each function yields its violations."""

from collections import Counter
from collections.abc import Iterator

from sim.engine.request import Batch, Request
from sim.engine.scheduler import Scheduler
from sim.workload.spec import RequestSpec, Segment, content

Violation = tuple[str, int | None, str]
"""The check, the request and what is wrong."""


def conservation(scheduler: Scheduler) -> Iterator[Violation]:
    pool, holders = scheduler.pool, scheduler.running + scheduler.in_transit
    pinned = {run.key: run.blocks for request in holders for run in request.pinned}
    held = sum(pinned.values()) + sum(request.blocks - request.public for request in holders)
    if lost := pool.total - pool.available - held:
        yield "blocks_conserved", None, f"{lost} of {pool.total} blocks are neither free, cached nor held"
    elif pool.ids and pool.free != (listed := len(pool.ids.returned) + pool.total - pool.ids.issued):
        yield "blocks_conserved", None, f"the free list has {listed} ids for {pool.free} free blocks"
    seated = len(scheduler.running if scheduler.reserve_prompts else holders)
    if (
        lost := scheduler.policy.slots
        - len(scheduler.free_slots)
        - seated
        - (scheduler.cohort.size if scheduler.cohort else 0)
    ):
        yield "slots_conserved", None, f"{lost} of {scheduler.policy.slots} batch slots are neither free nor held"
    for request in scheduler.encoder.holds:
        if request not in scheduler.running:
            yield "encoder_references", request.index, "it is not running, and still refers to the encoder cache"


def ownership(scheduler: Scheduler, batch: Batch) -> Iterator[Violation]:
    """A block that a request may write is in no other table, and not in the prefix cache."""
    holders = scheduler.running + scheduler.in_transit
    private = [block for request in holders for block in request.table[request.public :]]
    public = {block for request in holders for block in request.table[: request.public]}
    if len(set(private)) < len(private) or not public.isdisjoint(private):
        block = next(block for block, count in Counter(private).items() if count > 1 or block in public)
        owners = [request.index for request in holders if block in request.table]
        yield "single_owner", owners[-1], f"block {block} can be written, and is in the tables of requests {owners}"
    for request, start, _, _ in batch.prefills + batch.decodes:
        if start < request.public * scheduler.pool.block_size:
            yield "single_owner", request.index, f"it writes position {start}, in a block of the prefix cache"


def budgets(scheduler: Scheduler, batch: Batch) -> Iterator[Violation]:
    policy = scheduler.policy
    charged = sum(chunk.rows if policy.charges_drafts else 1 for chunk in batch.decodes)
    charged += sum(chunk.rows for chunk in batch.prefills)
    if batch.prefills and not policy.charges_drafts:  # FastDeploy's last chunk may run on to its image's end
        request, start, rows, _ = batch.prefills[-1]
        charged -= sum(min(i.tokens, rows) - 1 for i in request.spec.images if i.end == start + rows)
    with_images = sum(bool(chunk.request.images_in(chunk.start, chunk.rows)) for chunk in batch.prefills)
    for name, used, limit in (
        ("tokens", charged, policy.budget),
        ("running requests", len(scheduler.running), policy.slots),
        ("prefills", len(batch.prefills), policy.max_prefills),
        ("image prefills", with_images, policy.max_image_prefills),
    ):
        if used > limit:
            yield "budget", None, f"the step has {used} {name}, over the limit of {limit}"


def _prefix(spec: RequestSpec, tokens: int) -> list[Segment]:
    segments = []
    for name, length in content(spec):
        if tokens > 0:
            segments.append((name, min(length, tokens)))
        tokens -= length
    return segments


def prefix_content(request: Request, writers: dict[int, RequestSpec], block_size: int) -> Iterator[Violation]:
    """Cached blocks were computed from the same content as the request that now takes them."""
    last_from = {id(writers[block]): n for n, block in enumerate(request.table[: request.public]) if block in writers}
    for n in last_from.values():
        block, tokens = request.table[n], (n + 1) * block_size
        if _prefix(writers[block], tokens) != _prefix(request.spec, tokens):
            yield (
                "prefix_content",
                request.index,
                f"it takes cached block {block}, computed from another prompt or image",
            )


def at_rest(scheduler: Scheduler) -> Iterator[Violation]:
    """When no event is left, no request may be, and every block is free or cached."""
    yield from conservation(scheduler)
    if left := [*scheduler.running, *scheduler.waiting, *scheduler.arrived]:
        yield "progress", left[0].index, f"the engine stalled with {len(left)} requests unfinished"
