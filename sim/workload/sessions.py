"""Joins requests into sessions. A later turn is built as what it adds, and is then put behind the turn before."""

from collections.abc import Sequence
from typing import NamedTuple

from sim.core import limits
from sim.core.errors import InputError
from sim.workload.spec import RequestSpec, Turn


class Link(NamedTuple):
    session: str
    previous: int | None = None
    think_ns: int = 0
    keeps_prompt: bool = True  # of the turn before
    keeps_answer: bool = True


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
    if not link.keeps_prompt:
        return
    turn.earlier = earlier
    turn.history_len = earlier.total_len if link.keeps_answer else earlier.input_len
    spec.input_len += turn.history_len
    own_images = (image._replace(start=image.start + turn.history_len) for image in spec.images)
    spec.images = (*earlier.images, *own_images)
    if len(spec.images) > limits.IMAGES_PER_REQUEST:
        raise InputError(f"workload: a session has over {limits.IMAGES_PER_REQUEST} images, the limit. Use fewer.")


def traced_link(spec: RequestSpec, earlier: RequestSpec, link: Link) -> Link:
    """A trace gives whole prompts. One holds as much of the turn before as its length and its hash ids allow."""
    blocks = earlier.input_len // spec.hash_block_size if spec.hash_ids else 0
    agrees = spec.hash_ids[:blocks] == earlier.hash_ids[:blocks]
    keeps_answer = agrees and spec.input_len >= earlier.total_len
    keeps_prompt = keeps_answer or (not spec.hash_ids and spec.input_len > earlier.input_len)
    return link._replace(keeps_prompt=keeps_prompt, keeps_answer=keeps_answer)
