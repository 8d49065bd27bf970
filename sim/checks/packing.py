"""Transcripts on their way to the reference's process. Pickle is slow on many small arrays, so they are joined."""

from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np

from sim.core.evidence import ForwardId, Round, RowTrace, Transcript
from sim_kernels.arrays import Floats

_Name = tuple[int, int, int, int]


class _Joined(NamedTuple):
    rows: Floats
    lengths: list[int]

    @classmethod
    def of(cls, arrays: list[Floats]) -> "_Joined":
        return cls(np.concatenate(arrays) if arrays else np.zeros(0, np.float32), [len(array) for array in arrays])

    def parts(self) -> list[Floats]:
        return [self.rows[first:end] for first, end in pairwise(accumulate(self.lengths, initial=0))]


class Packed(NamedTuple):
    request: int
    traces: list[tuple[_Name, int, int, bool, int]]
    rounds: list[tuple[_Name, bool, int, list[int], int, int]]
    taps: dict[bool, _Joined]  # by whether they are a draft's, which has fewer
    logits: _Joined
    draft_logits: _Joined


def _name(forward: ForwardId) -> _Name:
    return forward.order, forward.replica, forward.step, forward.depth


def pack(transcript: Transcript) -> Packed:
    traces, rounds = transcript.traces, transcript.rounds
    taps: dict[bool, list[Floats]] = {False: [], True: []}
    for trace in traces:
        taps[trace.forward.depth > 0].append(trace.taps)
    return Packed(
        request=transcript.request,
        traces=[(_name(t.forward), t.first_row, t.start, t.logits is not None, t.proposal) for t in traces],
        rounds=[(_name(r.forward), r.prefill, r.position, r.drafts, len(r.draft_logits), r.accepted) for r in rounds],
        taps={is_draft: _Joined.of(arrays) for is_draft, arrays in taps.items()},
        logits=_Joined.of([trace.logits for trace in traces if trace.logits is not None]),
        draft_logits=_Joined.of([logits for entry in rounds for logits in entry.draft_logits]),
    )


def unpack(packed: Packed) -> Transcript:
    taps = {is_draft: iter(joined.parts()) for is_draft, joined in packed.taps.items()}
    logits = iter(packed.logits.parts())
    draft_logits = iter(packed.draft_logits.parts())
    transcript = Transcript(packed.request)
    for name, first_row, start, has_logits, proposal in packed.traces:
        forward = ForwardId(*name)
        own_logits = next(logits) if has_logits else None
        transcript.traces.append(
            RowTrace(forward, first_row, start, next(taps[forward.depth > 0]), own_logits, proposal)
        )
    for name, prefill, position, drafts, with_logits, accepted in packed.rounds:
        own = list(islice(draft_logits, with_logits))
        transcript.rounds.append(Round(ForwardId(*name), prefill, position, drafts, own, accepted))
    return transcript
