"""Makes a real vLLM write its steps for `mixstep audit`. It imports nothing of mixstep, so a copy works alone.

MIXSTEP_STEPS=steps.jsonl vllm serve MODEL --scheduler-cls sim.scheduling.vllm_recorder.AsyncRecorder
"""

import json
import os
import zlib
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

_Seqs = dict[str, dict[str, Any]]  # a step's JSON objects, by request


class Recorder(Scheduler):  # type: ignore[misc]
    """Like a worker, it follows only the scheduler's outputs. It writes a step once its tokens are known."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        managers = [type(manager) for manager in self.kv_cache_manager.coordinator.single_type_managers]
        if managers != [FullAttentionManager] or self.connector or self.hash_block_size != self.block_size:
            raise ValueError("A recording needs full attention in every layer, no KV connector and whole-block hits.")
        rank = self.parallel_config.data_parallel_index
        path = os.environ.get("MIXSTEP_STEPS", "steps.jsonl") + (f".{rank}" if rank else "")
        self._steps_file = open(path, "w", buffering=1)  # noqa: SIM115
        self._tables: dict[str, list[int]] = {}
        self._texts: dict[str, list[int]] = {}
        self._unwritten: list[tuple[Any, _Seqs]] = []
        self._write(block_size=self.block_size, num_blocks=self.kv_cache_config.num_blocks)

    def _write(self, **line: object) -> None:
        self._steps_file.write(json.dumps(line, separators=(",", ":")) + "\n")

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        output = super().schedule(*args, **kwargs)
        seqs: _Seqs = {}
        for name in output.finished_req_ids:
            self._tables.pop(name, None)
        for new in output.scheduled_new_reqs:
            self._tables[new.req_id] = list(new.block_ids[0])
            seqs[new.req_id] = {"start": new.num_computed_tokens, "prompt_token_ids": _prompt(new)}
        running = output.scheduled_cached_reqs
        for name, start, blocks in zip(running.req_ids, running.num_computed_tokens, running.new_block_ids):
            self._tables[name] += blocks[0] if blocks else []
            seqs[name] = {"start": start}
        for name, seq in seqs.items():
            seq.update(request=name, block_table=list(self._tables[name]))
        self._unwritten.append((output, seqs))
        return output

    def update_from_output(self, output: Any, result: Any) -> Any:
        if output.num_scheduled_tokens:
            sampled = dict(zip(result.req_ids, result.sampled_token_ids))
            while any(scheduled is output for scheduled, _ in self._unwritten):
                self._record(*self._unwritten.pop(0), sampled)
        while self._unwritten and not self._unwritten[0][1]:  # a step with no rows waits only for those before it
            self._record(*self._unwritten.pop(0), {})
        return super().update_from_output(output, result)

    def _record(self, output: Any, seqs: _Seqs, sampled: dict[str, list[int]]) -> None:
        for name in output.finished_req_ids:
            self._texts.pop(name, None)
        for name, seq in seqs.items():
            if "prompt_token_ids" in seq:
                self._texts[name] = list(seq["prompt_token_ids"])
            emitted = sampled.get(name, [])
            drafts = output.scheduled_spec_decode_tokens.get(name, [])  # all -1 when asynchronous
            accepted = emitted[:-1]
            rejected = drafts[len(accepted) :]
            rows = output.num_scheduled_tokens[name] - len(drafts)
            known = self._texts[name][seq["start"] : seq["start"] + rows]
            seq["token_ids"] = known + [-1] * (rows - len(known)) + accepted + rejected
            self._texts[name] += emitted
            if rejected:
                seq["rejected"] = len(rejected)
                self._roll_back(name, len(rejected))
        finished = sorted(output.finished_req_ids)
        preempted = sorted(output.preempted_req_ids or ())
        if seqs or finished or preempted:
            self._write(seqs=list(seqs.values()), finished=finished, preempted=preempted)

    def _roll_back(self, name: str, rejected: int) -> None:
        """Steps in flight were scheduled as if every draft were accepted."""
        for seq in (seqs[name] for _, seqs in self._unwritten if name in seqs):
            if "prompt_token_ids" in seq:
                return
            seq["start"] -= rejected


class AsyncRecorder(Recorder, AsyncScheduler):  # type: ignore[misc]
    pass


def _prompt(new: Any) -> list[int]:
    """All images have the same placeholder tokens, so each gets an id of its own."""
    tokens = list(new.prefill_token_ids)
    for image in new.mm_features or ():
        first, length = image.mm_position.offset, image.mm_position.length
        tokens[first : first + length] = [2**32 + zlib.crc32(image.identifier.encode())] * length
    return tokens
