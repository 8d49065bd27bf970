"""A scenario's requests: from a trace, prompts or a list, with draws for whatever those lack."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

from sim.core import limits
from sim.core.errors import InputError, log
from sim.scenario.schema import ListedRequest, Workload
from sim.workload.draws import IMAGE_KEYS, Draws, Quantity, own_image_names
from sim.workload.sessions import Link, join_turns, kept_tokens, traced_history
from sim.workload.spec import RequestSpec, image_grid, place_images
from sim.workload.traces import Trace, read_prompts, read_trace

Tokenise = Callable[[str], Sequence[int]]


class TraceSource(TypedDict):
    """Where a reader finds the requests in their own file."""

    lines: list[int]  # by request; in a file that is one JSON value, their places in its list
    clock_s: float | None  # the time of day at time 0; None unless the run keeps to the file's clock


@dataclass
class Requests:
    specs: list[RequestSpec]  # in order of arrival, but that a later turn may be sent later
    max_concurrency: int | None
    source: TraceSource | None = None


def build(workload: Workload, seed: int, tokenise: Tokenise) -> Requests:
    draws = Draws(workload, seed)
    concurrency = workload.max_concurrency
    source = None
    if workload.requests:
        specs = _listed(workload, draws, tokenise)
        draws.unused("workload.requests", *_DRAWN_KEYS, *IMAGE_KEYS)
    elif workload.trace:
        trace = read_trace(Path(workload.trace), workload)
        specs = _traced(trace, workload, draws)
        concurrency = concurrency or trace.max_concurrency
        source = TraceSource(lines=trace.lines, clock_s=None)
        if trace.clock_ns is not None and workload.time_scale == 1 and not concurrency:
            source["clock_s"] = trace.clock_ns / 1e9
    else:
        specs = _drawn(workload, draws, tokenise)
    if (
        max(spec.arrival_ns for spec in specs) * workload.time_scale + _longest_thinking_ns(specs)
        > limits.SECONDS * 10**9
    ):
        raise InputError(
            f"{workload.trace or 'workload'}: arrivals span more than the limit of ten years. "
            "Check time_unit, time_scale, request_rate and think_time_s."
        )
    if workload.time_scale != 1:
        for spec in specs:
            spec.arrival_ns = round(spec.arrival_ns * workload.time_scale)
    return Requests(specs, concurrency, source)


def _longest_thinking_ns(specs: Sequence[RequestSpec]) -> int:
    """In one session."""
    totals: Counter[str] = Counter()
    for spec in specs:
        if spec.turn:
            totals[spec.turn.session] += spec.turn.think_ns
    return max(totals.values(), default=0)


_DRAWN_KEYS = ("num_prompts", "input_len", "output_len", "request_rate", "burstiness", "shared_prefix_len", "turns")


def _drawn(workload: Workload, draws: Draws, tokenise: Tokenise) -> list[RequestSpec]:
    prompts = read_prompts(Path(workload.prompts), workload.limit) if workload.prompts else []
    count = len(prompts) or min(workload.num_prompts, workload.limit or limits.REQUESTS)
    arrivals = draws.arrivals_ns(count)
    prefix = 0 if prompts else workload.shared_prefix_len
    links: Sequence[Link | None] = [None] * count
    if workload.turns == 1:
        draws.unused("turns: 1", "think_time_s")
    else:
        links = _drawn_links(workload, draws, count)
        arrivals = [arrivals[int(link.session)] for link in links]
    columns = (
        arrivals,
        draws.integers(Quantity.INPUT, workload.input_len, len(links)),
        draws.integers(Quantity.OUTPUT, workload.output_len, len(links)),
    )
    specs = [RequestSpec(index, *row, prefix) for index, row in enumerate(zip(*columns))]
    openings = []
    for spec, link in zip(specs, links):
        if link and link.previous is not None:
            spec.shared_prefix_len = 0
        else:
            openings.append(spec)
    for spec, prompt in zip(openings, prompts):
        _set_prompt(spec, prompt, tokenise)
    if prompts:
        draws.unused("workload.prompts", "num_prompts", "shared_prefix_len", *["input_len"] * (workload.turns == 1))
    draws.unused("no trace", "hash_block_size", "columns", "time_unit", "date_order", "skip_bad_rows")
    draws.add_images(specs)
    join_turns(specs, links)
    return specs


def _drawn_links(workload: Workload, draws: Draws, sessions: int) -> list[Link]:
    """Each session's turns follow each other in the list. Its name is its number."""
    turns = draws.integers(Quantity.TURNS, workload.turns, sessions)
    count = min(sum(turns), workload.limit or sum(turns))
    if count > limits.REQUESTS:
        raise InputError(
            f"workload: num_prompts and turns give {count:,} requests, over the limit of {limits.REQUESTS:,}. "
            "Lower one of them."
        )
    think_times = draws.think_times_ns(count)
    links: list[Link] = []
    for session, length in enumerate(turns):
        name = str(session)
        for turn in range(min(length, count - len(links))):
            links.append(Link(name, len(links) - 1, think_times[len(links)]) if turn else Link(name))
    return links


def _set_prompt(spec: RequestSpec, prompt: str, tokenise: Tokenise) -> None:
    spec.prompt, spec.token_ids = prompt, tuple(tokenise(prompt))
    spec.input_len = len(spec.token_ids)


def specs_of(trace: Trace) -> list[RequestSpec]:
    """Of a trace that has times, and that no scenario adds to."""
    workload = Workload()
    return _traced(trace, workload, Draws(workload, seed=0))


def _traced(trace: Trace, workload: Workload, draws: Draws) -> list[RequestSpec]:
    draws.unused("a trace", "num_prompts", "input_len", "output_len", "turns")
    if trace.arrival_ns is not None:
        draws.unused("a trace that has times (use time_scale)", "request_rate", "burstiness")
    arrivals = trace.arrival_ns or _drawn_arrivals(trace, draws)
    prefix = 0 if trace.hash_ids else workload.shared_prefix_len
    rows = zip(arrivals, trace.input_len, trace.output_len)
    specs = [RequestSpec(index, *row, prefix) for index, row in enumerate(rows)]
    for spec, priority in zip(specs, trace.priority or ()):
        spec.priority = priority
    for spec, cached in zip(specs, trace.cached_tokens or ()):
        spec.shared_prefix_len = max(spec.shared_prefix_len, min(cached, spec.input_len))
    if trace.hash_ids:
        draws.unused("a trace that has hash_ids", "shared_prefix_len")
        _set_hash_ids(specs, trace.hash_ids, workload, str(workload.trace))
    has_images = trace.image_tokens is not None or trace.num_images is not None
    links = _traced_links(trace, specs, draws, shares_text=not has_images)
    if has_images:
        _set_traced_images(trace, specs, draws)
    else:
        draws.add_images(specs)
    if links:
        join_turns(specs, links)
    return specs


def _drawn_arrivals(trace: Trace, draws: Draws) -> list[int]:
    """`request_rate` paces first turns. A later turn waits only for the one before."""
    previous = trace.previous or [None] * len(trace.lines)
    openings = iter(draws.arrivals_ns(previous.count(None)))
    arrivals: list[int] = []
    for place in previous:
        arrivals.append(next(openings) if place is None else arrivals[place])
    return arrivals


def _traced_links(trace: Trace, specs: list[RequestSpec], draws: Draws, shares_text: bool) -> list[Link | None]:
    """Leaves each turn with the length of what it adds."""
    if not (trace.session and trace.previous):
        draws.unused("a trace that has no sessions", "think_time_s")
        return []
    links: list[Link | None] = []
    history_lens = [0] * len(specs)
    think_times = zip(trace.think_ns or [None] * len(specs), draws.think_times_ns(len(specs)))
    for place, (session, previous, (given_ns, drawn_ns)) in enumerate(zip(trace.session, trace.previous, think_times)):
        link = None
        if session is not None:
            link = Link(session, previous, drawn_ns if given_ns is None else given_ns, "none")
        if link and previous is not None and shares_text:
            earlier = specs[previous]
            link = link._replace(history=traced_history(specs[place], earlier))
            history_lens[place] = kept_tokens(link.history, earlier.input_len, earlier.output_len)
        links.append(link)
    for spec, history_len in zip(specs, history_lens):
        if history_len:
            spec.input_len -= history_len
            spec.shared_prefix_len = 0
    unshared = sum(bool(link and link.previous is not None and link.history != "all") for link in links)
    if unshared:
        log.info(
            f"{draws.workload.trace or 'workload'}: {unshared:,} turns cannot hold the answer before them, by their "
            "lengths, hash ids or images. They still wait for it."
        )
    return links


def _set_traced_images(trace: Trace, specs: list[RequestSpec], draws: Draws) -> None:
    draws.unused("a trace that has images", *(IMAGE_KEYS if trace.image_tokens else IMAGE_KEYS[:1]))
    for index, spec in enumerate(specs):
        where = f"{draws.workload.trace}, line {trace.lines[index]}"
        if trace.image_tokens:
            _set_images(spec, trace.image_tokens[index], (trace.image_ids or [[]] * (index + 1))[index], [], where)
        elif trace.num_images and (count := trace.num_images[index]):
            # The log gives only a count, so drawn sizes shrink to fit the prompt that included them.
            grids, names = draws.images(index, min(count, limits.IMAGES_PER_REQUEST + 1))
            room = max(1, spec.input_len // count)
            _set_images(spec, [min(tokens, room) for tokens, _ in grids], names, [], where)


def _set_images(
    spec: RequestSpec, sizes: Sequence[int | str], names: list[int], offsets: list[int], where: str
) -> None:
    if len(sizes) > limits.IMAGES_PER_REQUEST:
        raise InputError(f"{where}: over the limit of {limits.IMAGES_PER_REQUEST} images. Check the column.")
    grids = [image_grid(size) for size in sizes]
    image_tokens = sum(tokens for tokens, _ in grids)
    if spec.prompt is not None:
        spec.input_len += image_tokens
    if (text := spec.input_len - image_tokens) < 0:
        raise InputError(
            f"{where}: the images take {image_tokens} tokens and the input has {spec.input_len}. "
            "Include the images in the input length."
        )
    if any(given and len(given) != len(sizes) for given in (names, offsets)):
        raise InputError(f"{where}: give one of image_ids and of image_offsets for each image, or none.")
    if offsets != sorted(offsets) or max(offsets, default=0) > text:
        raise InputError(f"{where}: image_offsets should rise, and lie within the {text} tokens of text.")
    offsets = offsets or [min(spec.shared_prefix_len, text)] * len(sizes)
    spec.images = place_images(grids, names or own_image_names(spec.id, len(sizes)), offsets)


def _set_hash_ids(specs: list[RequestSpec], ids: list[list[int]], workload: Workload, source: str) -> None:
    pairs = {(spec.input_len, len(names)) for spec, names in zip(specs, ids) if names}
    if not pairs:
        return
    size = workload.hash_block_size
    if size is None:
        powers = [2**n for n in range(25)]
        fits = [b for b in powers if all(count == -(-length // b) for length, count in pairs)]
        fits = fits or [b for b in powers if all(0 <= count - length // b <= 1 for length, count in pairs)]
        if not fits or (len(fits) > 1 and any(count > 1 for _, count in pairs)):
            raise InputError(f"{source}: cannot tell how many tokens a hash id is. Set workload.hash_block_size.")
        size = fits[0]
    for spec, names in zip(specs, ids):
        spec.hash_ids, spec.hash_block_size = tuple(names), size


def _listed(workload: Workload, draws: Draws, tokenise: Tokenise) -> list[RequestSpec]:
    entries = sorted(_with_arrivals(workload.requests), key=lambda entry: entry.arrival_ns)[: workload.limit]
    think_times = draws.think_times_ns(len(entries))
    specs: list[RequestSpec] = []
    links: list[Link | None] = []
    latest: dict[str | None, tuple[int, int, int]] = {}  # by session: its latest turn's place, whole prompt and output
    for index, arrival_ns, request in entries:
        where = f"workload.requests.{index}"
        session = None if request.session is None else str(request.session)
        previous, earlier_input, earlier_output = latest.get(session, (None, 0, 0))
        history_len = kept_tokens(request.history, earlier_input, earlier_output)
        if request.prompt is None and request.input_len < history_len:
            raise InputError(
                f"{where}: input_len is {request.input_len}, and the earlier turns of its session have {history_len} "
                "tokens with their outputs. Include them in input_len, or set history: none."
            )
        if previous is None and (idle := request.changed("think_time_s", "history")):
            log.warning(f"workload.requests: {', '.join(idle)} not modelled in a request that follows no turn.")
        if history_len and request.shared_prefix_len:
            log.warning("workload.requests: shared_prefix_len not modelled in a turn that begins with its history.")
        name = index if request.id is None else request.id
        spec = RequestSpec(name, arrival_ns, request.input_len - history_len, request.output_len)
        spec.shared_prefix_len = request.shared_prefix_len if not history_len else 0
        spec.priority = request.priority
        spec.temperature = request.temperature
        spec.abort_after_ns = None if request.abort_after_s is None else round(request.abort_after_s * 1e9)
        if request.prompt is not None:
            _set_prompt(spec, request.prompt, tokenise)
        _set_images(spec, request.image_tokens, request.image_ids, request.image_offsets, where)
        think_ns = round(request.think_time_s * 1e9) or think_times[len(specs)]
        links.append(None if session is None else Link(session, previous, think_ns, request.history))
        if session is not None:
            latest[session] = len(specs), history_len + spec.input_len, spec.output_len
        specs.append(spec)
    if not latest:
        draws.unused("no sessions", "think_time_s")
    join_turns(specs, links)
    _set_hash_ids(specs, [entry.request.hash_ids for entry in entries], workload, "workload.requests")
    return specs


class _Entry(NamedTuple):
    place: int
    arrival_ns: int
    request: ListedRequest


def _with_arrivals(requests: Sequence[ListedRequest]) -> Iterator[_Entry]:
    """A turn arrives no earlier than the one before it, so sorting keeps a session's order."""
    latest_ns: dict[str, int] = {}
    for place, request in enumerate(requests):
        arrival_ns = round(request.arrival_s * 1e9)
        if request.session is not None:
            session = str(request.session)
            arrival_ns = latest_ns[session] = max(arrival_ns, latest_ns.get(session, 0))
        yield _Entry(place, arrival_ns, request)
