"""Links between turns. A turn is a row's place, and `previous` gives the place of the turn before each."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sim.core import limits
from sim.io import values
from sim.workload.traces.trace import Trace

NO_PARENT = (None, "-1")
# Up to this share of later turns may look like new text in a trace of whole prompts, since histories get summarised.
_MOST_SHRUNK_SHARE = 1 / 3


class Links(NamedTuple):
    session: list[str | None]
    previous: list[int | None]


def by_session(names: list[str | None], turns: Sequence[int | None], times: Sequence[int | None]) -> Links:
    """A session's turns follow their numbers, or else their times, or else the file."""
    members = defaultdict(list)
    for place, name in enumerate(names):
        if name is not None:
            members[name].append(place)
    previous: list[int | None] = [None] * len(names)
    for places in members.values():
        numbers = {place: turn for place in places if (turn := turns[place]) is not None}
        if len(set(numbers.values())) == len(places):
            ordered = sorted(places, key=numbers.__getitem__)
        else:
            ordered = _in_order_of_time(places, times)
        if len(numbers) == len(places) and 1 < len(set(numbers.values())) < len(places):
            _link_repeated_turns(ordered, numbers, previous)
            continue
        for before, place in itertools.pairwise(ordered):
            previous[place] = before
    return Links(names, previous)


def _in_order_of_time(places: list[int], times: Sequence[int | None]) -> list[int]:
    """A row with no time stays behind the row above it."""
    taken = {}
    last = None
    for place in places:
        last = last if times[place] is None else times[place]
        taken[place] = (last is not None, last or 0)
    return sorted(places, key=taken.__getitem__)


def _link_repeated_turns(ordered: list[int], numbers: dict[int, int], previous: list[int | None]) -> None:
    """The session branches, or begins again."""
    latest: dict[int, int] = {}
    for place in ordered:
        previous[place] = latest.get(numbers[place] - 1)
        latest[numbers[place]] = place


def by_parent(chat_ids: list[str | None], parents: list[str | None]) -> Links:
    """An id that is used again means its latest row above."""
    places = {chat_id: place for place, chat_id in reversed(list(enumerate(chat_ids)))}
    previous: list[int | None] = []
    for place, (chat_id, parent) in enumerate(zip(chat_ids, parents)):
        previous.append(None if parent in NO_PARENT else places.get(parent))
        places[chat_id] = place
    session = list(chat_ids)
    for place in _parents_first(previous):
        if (before := previous[place]) is not None:
            session[place] = session[before]
    return Links(session, previous)


def _parents_first(previous: list[int | None]) -> list[int]:
    """In the file's order, except that a turn waits for the one before it."""
    order: list[int] = []
    placed = [False] * len(previous)
    waiting = defaultdict(list)
    for place, before in enumerate(previous):
        if before is not None and not placed[before]:
            waiting[before].append(place)
            continue
        ready = [place]
        for turn in ready:
            placed[turn] = True
            ready += waiting.pop(turn, [])
        order += ready
    if len(order) < len(previous):
        raise values.BadValue("leads back to this row. Give the first turn -1", _on_cycle(previous, placed))
    return order


def _on_cycle(previous: list[int | None], placed: list[bool]) -> int:
    seen = set()
    place = placed.index(False)
    while place not in seen:
        seen.add(place)
        before = previous[place]
        assert before is not None  # a first turn is always placed
        place = before
    return place


def arrival_order(previous: list[int | None], times: Sequence[int | None]) -> tuple[list[int], list[int]]:
    """The places in order of arrival, and each place's time. No turn arrives before the one that it follows."""
    arrivals = []
    last = min((time for time in times if time is not None), default=0)
    for time in times:  # a first turn with no time takes that of the row above
        last = last if time is None else time
        arrivals.append(last)
    order = _parents_first(previous)
    for place in order:
        if (before := previous[place]) is not None:
            arrivals[place] = arrivals[before] if times[place] is None else max(arrivals[place], arrivals[before])
    return sorted(order, key=arrivals.__getitem__), arrivals


def gives_only_new_text(trace: Trace) -> bool:
    """Whether later turns leave out their history. A whole prompt begins as the one before does, and is longer."""
    links = [(before, place) for place, before in enumerate(trace.previous or []) if before is not None]

    def is_whole(before: int, place: int) -> bool:
        if trace.hash_ids and len(trace.hash_ids[before]) > 1 and trace.hash_ids[place]:
            return trace.hash_ids[place][0] == trace.hash_ids[before][0]
        return trace.input_len[place] > trace.input_len[before]

    return sum(not is_whole(*link) for link in links) > _MOST_SHRUNK_SHARE * len(links)


def add_history(trace: Trace) -> None:
    """Makes each turn's new text a whole prompt. Its hash ids named only the new text, so they go."""
    for place, before in enumerate(trace.previous or []):
        if before is None:
            continue
        trace.input_len[place] += trace.input_len[before] + trace.output_len[before]
        if trace.input_len[place] > limits.TOKENS:
            problem = f"with the earlier turns is over the limit of {limits.TOKENS:,}. Split the session"
            raise values.BadValue(problem, place)
        if trace.hash_ids:
            trace.hash_ids[place] = []
