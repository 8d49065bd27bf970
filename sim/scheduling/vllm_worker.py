"""Turns vLLM's `SchedulerOutput` into a batch. Like a real worker, it keeps its own rows, tables and lengths."""

import heapq
from dataclasses import dataclass
from typing import Any

from sim.core.records import Batch, BlockTable, Chunk, Image, Request, StepOutput
from sim.core.violations import Halt
from sim.workload.spec import ContentKind, content_id, content_parts
from sim_kernels.noise import make_key

_PLACEHOLDER = 0  # for an image's cells, which differ only by the image's identifier
_IDS = 2**30
# Outputs differ only in their first id. So equal blocks follow different prefixes, which a cache must tell apart.
_COMMON_OUTPUT = content_id(ContentKind.OUTPUT, -1)


def prompt_ids(request: Request) -> list[int]:
    """Ids that are equal exactly where the text is, so that no two prompts share a block by chance."""
    ids: list[int] = []
    prompt = request.content[:-1]  # the last segment is its output
    for name, length in prompt or [(_own_text(request.index), request.input_len)]:
        if request.content and content_parts(name)[0] == ContentKind.OUTPUT:  # the answer of an earlier turn
            ids += _output_ids(name, len(ids), range(len(ids), len(ids) + length))
        else:
            ids += _ids(name, range(length))
    for image in request.images:
        ids[image.start : image.end] = [_PLACEHOLDER] * image.tokens
    return ids


def _output_ids(name: int, input_len: int, positions: range) -> list[int]:
    ids = _ids(_COMMON_OUTPUT, positions)
    if positions.start == input_len:
        ids[:1] = _ids(name, positions[:1])
    return ids


def _own_text(index: int) -> int:
    """A content id that no shared text has."""
    return content_id(ContentKind.OUTPUT, index)


def _ids(name: int, places: range) -> list[int]:
    """vLLM's ids have 32 bits. Two texts differ in their first id or in their stride."""
    stride, first = divmod(make_key(name % 2**64, name >> 64), _IDS)
    return [1 + (first + place * (stride | 1)) % _IDS for place in places]


@dataclass(slots=True)
class _Row:
    slot: int
    table: BlockTable
    prefill_end: int
    decoding: bool = False
    drafts_in_flight: int = 0


class Worker:
    def __init__(self, slots: int, asynchronous: bool) -> None:
        self._asynchronous = asynchronous
        self._free_slots = list(range(slots))
        self._requests: dict[str, Request] = {}  # that have not finished, by vLLM's id
        self._tokens: dict[str, list[int]] = {}
        self._proposed: dict[str, tuple[int, ...]] = {}
        self._rows: dict[str, _Row] = {}
        self._in_flight: list[list[tuple[_Row, int]]] = []  # for each step, its rows and their drafts
        self._unreported: set[str] = set()  # finished, and no output has said so yet
        self._features: dict[int, int] = {}  # tokens, by digest

        # From outputs that had no rows.
        self._preempted: list[int] = []
        self._evicted: list[int] = []

    def add(self, request: Request) -> list[int]:
        """Returns its prompt."""
        self._requests[str(request.index)] = request
        self._tokens[str(request.index)] = prompt = prompt_ids(request)
        return list(prompt)

    def batch(self, output: Any, encoder_cache_size: int) -> Batch | None:
        """None if the output has no rows."""
        self._drop_rows(output)
        starts = self._admit(output.scheduled_new_reqs) | self._extend(output.scheduled_cached_reqs)
        for identifier in output.free_encoder_mm_hashes:
            self._features.pop(int(identifier), None)
            self._evicted.append(int(identifier))
        if starts.keys() != output.num_scheduled_tokens.keys():
            name = min(starts.keys() ^ output.num_scheduled_tokens.keys())
            raise self._wrong("invalid_batch", name, "num_scheduled_tokens and the scheduled requests disagree on it")
        if not starts:
            return None

        prefills: list[Chunk] = []
        decodes: list[Chunk] = []
        self._in_flight.append([])
        for name, rows in output.num_scheduled_tokens.items():
            chunks = decodes if self._rows[name].decoding else prefills
            chunks.append(self._chunk(name, starts[name], rows, output.scheduled_spec_decode_tokens.get(name, [])))
        images = self._encode(output.scheduled_encoder_inputs, encoder_cache_size)
        preempted = tuple(index for index in self._preempted if str(index) in self._requests)
        batch = Batch(tuple(prefills), tuple(decodes), images, preempted, evicted_images=tuple(self._evicted))
        self._preempted = []
        self._evicted = []
        return batch

    def _drop_rows(self, output: Any) -> None:
        if unreported := self._unreported - output.finished_req_ids:
            message = "it has finished and is not in finished_req_ids, so the worker would keep its row for ever"
            raise self._wrong("slots_conserved", min(unreported), message)
        if again := output.finished_req_ids - self._unreported:
            message = "it is in finished_req_ids a second time, so the engine would never come to rest"
            raise self._wrong("slots_conserved", min(again), message)
        self._unreported.clear()
        preempted = sorted(output.preempted_req_ids or ())
        for name in [*sorted(output.finished_req_ids), *preempted]:
            if row := self._rows.pop(name, None):
                heapq.heappush(self._free_slots, row.slot)
        self._preempted += map(int, preempted)

    def _admit(self, new_requests: list[Any]) -> dict[str, int]:
        for new in new_requests:
            name = new.req_id
            if name in self._rows:
                raise self._wrong("slots_conserved", name, "it is admitted again, and was never in preempted_req_ids")
            if name not in self._requests:
                raise self._wrong("invalid_batch", name, "it is admitted, and has ended or never came")
            if not self._free_slots:
                message = f"it is admitted while the worker's {len(self._rows)} rows are all taken"
                raise self._wrong("budget", name, message)
            if list(new.prefill_token_ids) != (tokens := self._tokens[name]):
                message = f"it is admitted with {len(new.prefill_token_ids)} tokens that are not its {len(tokens)} own"
                raise self._wrong("lengths", name, message)
            self._rows[name] = _Row(heapq.heappop(self._free_slots), tuple(new.block_ids[0]), len(tokens))
        return {new.req_id: new.num_computed_tokens for new in new_requests}

    def _extend(self, running: Any) -> dict[str, int]:
        for name, new_blocks in zip(running.req_ids, running.new_block_ids):
            if name not in self._rows and name in self._requests:
                raise self._wrong("preempted_runs", name, "it was preempted, and runs without being admitted again")
            if name not in self._requests:
                raise self._wrong("invalid_batch", name, "it runs, and has ended or never came")
            if new_blocks:
                self._rows[name].table += tuple(new_blocks[0])
        return dict(zip(running.req_ids, running.num_computed_tokens))

    def _chunk(self, name: str, start: int, rows: int, drafts: list[int]) -> Chunk:
        row = self._rows[name]
        if row.decoding and not self._asynchronous and tuple(drafts) != self._proposed[name][: len(drafts)]:
            raise self._wrong("draft_tokens", name, "its scheduled drafts are not those that the worker last proposed")
        row.decoding = row.decoding or start + rows - len(drafts) >= row.prefill_end
        chunk = Chunk(int(name), row.slot, start, rows, (row.table,), row.decoding, len(drafts), row.drafts_in_flight)
        row.drafts_in_flight += len(drafts)
        self._in_flight[-1].append((row, len(drafts)))
        return chunk

    def _encode(self, inputs: dict[str, list[int]], cache_size: int) -> tuple[Image, ...]:
        images = tuple(self._requests[name].images[place] for name, places in inputs.items() for place in places)
        self._features.update((image.digest, image.tokens) for image in images)
        if images and (held := sum(self._features.values())) > cache_size:
            raise Halt("budget", None, f"the worker holds {held} image tokens, in an encoder cache of {cache_size}")
        return images

    def holds(self, name: str) -> bool:
        return name in self._requests

    def is_running(self, name: str) -> bool:
        return name in self._rows

    def sampled_ids(self, output: StepOutput) -> dict[str, list[int]]:
        """The ids that stand for a step's tokens."""
        for row, drafts in self._in_flight.pop(0):
            row.drafts_in_flight -= drafts
        sampled = {}
        for index, tokens in output.tokens.items():
            name = str(index)
            known = self._tokens.get(name, [])  # nothing, if this step was scheduled past its end
            input_len = self._requests[name].input_len if name in self._requests else -1
            sampled[name] = _output_ids(_own_text(index), input_len, range(len(known), len(known) + len(tokens)))
            known += sampled[name]
            if name in self._requests:
                self._proposed[name] = output.drafts[index]
        return sampled

    def check_delivery(self, sampled: dict[str, list[int]], delivered: dict[str, list[int]]) -> None:
        """The client gets each sampled token, up to its output length."""
        for name in sampled.keys() | delivered.keys():
            owed = []
            if request := self._requests.get(name):
                excess = max(0, len(self._tokens[name]) - request.input_len - request.output_len)
                owed = sampled.get(name, [])[: -excess or None]
            if (got := delivered.get(name, [])) != owed:
                message = f"the step made {len(owed)} tokens for its client, and {len(got)} were sent"
                if len(got) == len(owed):
                    message += ", but not the same"
                raise self._wrong("output_length", name, message)

    def next_turn(self, name: str) -> tuple[Request, list[int], int] | None:
        """A request, a prompt that goes on from its output, and how many of those tokens have KV or soon will."""
        if (request := self._requests.get(name)) is None:
            return None
        tokens = self._tokens[name]
        sampled = tokens[: request.input_len + request.output_len]
        still_running = any(row is self._rows.get(name) for step in self._in_flight for row, _ in step)
        return request, [*sampled, *_ids(_own_text(request.index), range(2))], len(tokens) - 1 + still_running

    def finish(self, name: str) -> int:
        if self._requests.pop(name, None) is None:
            raise self._wrong("invalid_batch", name, "it is finished twice")
        del self._tokens[name]
        self._proposed.pop(name, None)
        self._unreported.add(name)
        return int(name)

    @staticmethod
    def _wrong(check: str, name: str, message: str) -> Halt:
        return Halt(check, int(name), message)
