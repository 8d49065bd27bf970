"""From requests back to the entries of `workload.requests`."""

from collections.abc import Mapping
from itertools import accumulate

from sim.scenario.schema import ListedRequest
from sim.workload.sessions import History
from sim.workload.spec import RequestSpec, Turn, image_grid


def as_listed(specs: Mapping[int, RequestSpec]) -> list[ListedRequest]:
    """`specs` are some of a workload's, by their place in it.

    A list cannot say that a session branches, so a second branch begins a session of its own.
    """
    listed = []
    sessions: dict[int, str] = {}  # by the place of each one's latest turn
    for place, spec in specs.items():
        turn = spec.turn
        follows = False
        if turn and turn.previous in sessions:
            sessions[place] = sessions.pop(turn.previous)
            follows = True
        elif turn:
            sessions[place] = turn.session if turn.previous is None else f"{turn.session} from request {place}"
        listed.append(_entry(spec, sessions.get(place), turn if follows else None))
    return listed


def _entry(spec: RequestSpec, session: str | None, turn: Turn | None) -> ListedRequest:
    """`turn` is None if the list does not have the turn before."""
    history_len = turn.history_len if turn else 0
    history: History = "all"
    if turn and not (turn.earlier and history_len == turn.earlier.total_len):
        history = "prompt" if history_len else "none"
    images = [image for image in spec.images if image.start >= history_len]
    before = accumulate((image.tokens for image in images), initial=history_len)
    return ListedRequest(
        id=spec.id,
        arrival_s=spec.arrival_ns / 1e9,
        input_len=spec.input_len,
        output_len=spec.output_len,
        shared_prefix_len=spec.shared_prefix_len,
        hash_ids=list(spec.hash_ids),
        image_tokens=[
            image.tokens
            if image_grid(image.tokens)[1] == image.columns
            else f"{28 * image.columns}x{28 * image.tokens // image.columns}"
            for image in images
        ],
        image_ids=[image.name for image in images],
        image_offsets=[image.start - tokens for image, tokens in zip(images, before)],
        prompt=spec.prompt,
        priority=spec.priority,
        session=session,
        think_time_s=turn.think_ns / 1e9 if turn else 0,
        history=history,
        abort_after_s=None if spec.abort_after_ns is None else spec.abort_after_ns / 1e9,
        temperature=spec.temperature,
    )
