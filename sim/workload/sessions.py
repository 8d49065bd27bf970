"""Joins requests into sessions. A later turn is built as what it adds, and is then put behind the turn before."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sim.core import limits
from sim.core.errors import InputError
from sim.workload.spec import RequestSpec, Turn

History = Literal["all", "prompt", "none"]
"""What a prompt begins with, of the turn before."""


def kept_tokens(history: History, input_len: int, output_len: int) -> int:
    return {"all": input_len + output_len, "prompt": input_len, "none": 0}[history]


class Link(NamedTuple):
    session: str
    previous: int | None = None
    think_ns: int = 0
    history: History = "all"


def join_turns(specs: Sequence[RequestSpec], links: Sequence[Link | None]) -> None:
    for spec, link in zip(specs, links, strict=True):
        if link and link.previous is None:
            spec.turn = Turn(link.session)
        elif link:
            _follow(spec, link, specs)


def _follow(spec: RequestSpec, link: Link, specs: Sequence[RequestSpec]) -> None:
    assert link.previous is not None
    earlier = specs[link.previous]
    assert earlier.turn
    spec.turn = turn = Turn(link.session, earlier.turn.number + 1, link.previous, link.think_ns)
    if turn.number >= limits.TURNS:
        raise InputError(f"workload: a session has over {limits.TURNS:,} turns, which is the limit. Check its name.")
    if link.history == "none":
        return
    turn.earlier = earlier
    turn.history_len = kept_tokens(link.history, earlier.input_len, earlier.output_len)
    spec.input_len += turn.history_len
    own_images = (image._replace(start=image.start + turn.history_len) for image in spec.images)
    spec.images = (*earlier.images, *own_images)
    if len(spec.images) > limits.IMAGES_PER_REQUEST:
        raise InputError(f"workload: a session has over {limits.IMAGES_PER_REQUEST} images, the limit. Use fewer.")


def traced_history(spec: RequestSpec, earlier: RequestSpec) -> History:
    """A trace gives whole prompts. One holds as much of the turn before as its length and its hash ids allow."""
    blocks = earlier.input_len // spec.hash_block_size if spec.hash_ids else 0
    if spec.input_len >= earlier.total_len and spec.hash_ids[:blocks] == earlier.hash_ids[:blocks]:
        return "all"
    return "prompt" if spec.input_len > earlier.input_len and not spec.hash_ids else "none"
