"""Drives one of vLLM's own schedulers, as vLLM's engine core does."""

import functools
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from sim.core.errors import InputError, brief
from sim.core.records import Batch, Limit, Request, StepOutput, Usage
from sim.core.settings import EngineSettings
from sim.core.violations import Halt, guarded_call
from sim.scheduling import vllm_setup
from sim.scheduling.inferred_limit import inferred_limit
from sim.scheduling.vllm_contract import Contract
from sim.scheduling.vllm_worker import Worker

_EMPTY_PASSES = 8  # in a row with nothing in flight, after which nothing will ever run


class VllmScheduler:
    def __init__(self, cls: type, settings: EngineSettings, policy: str) -> None:
        self._name = cls.__name__
        self._settings = settings
        self._construct = vllm_setup.build(cls, vllm_setup.engine_config(settings, policy), settings)
        self._worker = Worker(settings.max_num_seqs, asynchronous=settings.runs_ahead)
        self._contract = Contract(settings)
        self._in_flight: list[Any] = []  # vLLM's outputs; in a pipeline, those with no rows too
        self._encoder_cache_size = 0

    @functools.cached_property
    def _built(self) -> vllm_setup.Built:
        return guarded_call(f"{self._name}()", self._construct)

    def _call(self, method: str, *arguments: object) -> Any:
        return guarded_call(f"{self._name}.{method}", getattr(self._built.scheduler, method), *arguments)

    def add(self, request: Request) -> None:
        self._contract.add(request)
        if request.images:
            sizes = [image.tokens for image in request.images]
            self._make_room_for(max(sizes) if self._settings.enable_chunked_prefill else sum(sizes))
        self._call("add_request", self._vllm_request(request, self._worker.add(request)))

    def abort(self, request: int) -> bool:
        from vllm.v1.request import RequestStatus

        name = str(request)
        if not self._worker.holds(name):
            return False
        self._call("finish_requests", name, RequestStatus.FINISHED_ABORTED)
        self._forget(name)
        return True

    def _vllm_request(self, request: Request, prompt: list[int]) -> Any:
        from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request as VllmRequest

        features = [
            MultiModalFeatureSpec(None, "image", str(image.digest), PlaceholderRange(image.start, image.tokens))
            for image in request.images
        ]
        return VllmRequest(
            request_id=str(request.index),
            prompt_token_ids=prompt,
            sampling_params=SamplingParams(max_tokens=request.output_len, ignore_eos=True),
            pooling_params=None,
            arrival_time=request.arrival_s + request.index * 1e-10,  # real arrivals never tie
            mm_features=features,
            priority=request.priority,
            cache_salt=next((str(name) for name, length in request.content if not length), None),
            block_hasher=self._built.block_hasher,
        )

    def _make_room_for(self, image_tokens: int) -> None:
        """vLLM sizes the encoder for the model's largest image. Here that is the largest so far."""
        if self._settings.disable_chunked_mm_input and image_tokens > self._settings.max_num_batched_tokens:
            raise InputError(
                f"engine.disable_chunked_mm_input: vLLM refuses it when an image ({image_tokens:,} tokens) is over "
                "max_num_batched_tokens. Raise that."
            )
        scheduler = self._built.scheduler
        budget = max(self._settings.max_num_batched_tokens, image_tokens)
        if (more := budget - self._contract.encoder_budget) > 0:
            self._contract.encoder_budget += more
            scheduler.max_num_encoder_input_tokens += more
        more = max(self._settings.encoder_cache_size, image_tokens) - self._encoder_cache_size
        if more > 0:
            self._encoder_cache_size += more
            cache = scheduler.encoder_cache_manager
            cache.cache_size += more
            cache.num_free_slots += more
            cache.num_freeable_slots += more

    def schedule(self) -> Batch | None:
        if self._settings.pipeline_stages > 1:
            return self._fill_pipeline()
        for _ in range(1 if self._in_flight else _EMPTY_PASSES):
            if not self._call("has_requests"):
                return None
            if batch := self._pass():
                return batch
            self._end_empty_step(self._in_flight.pop())
        return None

    def _fill_pipeline(self) -> Batch | None:
        """A step with no rows keeps its place in the queue, and ends as soon as it is the oldest."""
        queue = self._in_flight
        for _ in range(2 * (_EMPTY_PASSES + self._settings.depth)):
            if len(queue) < self._settings.depth and self._call("should_schedule"):
                if batch := self._pass():
                    return batch
            elif queue and not queue[0].num_scheduled_tokens:
                self._end_empty_step(queue.pop(0))
            else:
                break
        return None

    def _pass(self) -> Batch | None:
        output = self._call("schedule")
        if not hasattr(output, "num_scheduled_tokens"):
            raise Halt("invalid_batch", None, f"{self._name}.schedule returned {brief(output)}, not a SchedulerOutput")
        self._contract.check_lists(output)
        self._in_flight.append(output)
        if batch := self._worker.batch(output, self._encoder_cache_size):
            self._contract.check_batch(output, batch)
            return replace(batch, limit=self._limit(batch))
        return None

    def _end_empty_step(self, output: Any) -> None:
        if self._report(output, {}):
            raise Halt("output_length", None, "a step with no rows finished a request")

    def _limit(self, batch: Batch) -> Limit:
        running, waiting = self._built.scheduler.get_request_counts()
        return inferred_limit(batch, self._settings, running, waiting, otherwise=Limit.KV)

    def update(self, batch: Batch, output: StepOutput) -> Sequence[int]:
        from vllm.v1.outputs import DraftTokenIds

        self._contract.on_output(output)
        finished = self._report(self._in_flight.pop(0), self._worker.sampled_ids(output))
        if self._settings.num_speculative_tokens and not self._settings.runs_ahead:
            drafts = {str(index): list(tokens) for index, tokens in output.drafts.items()}
            if self._settings.pipeline_stages > 1:  # a request may have been preempted since
                drafts = {name: tokens for name, tokens in drafts.items() if self._worker.is_running(name)}
            elif self._settings.draft_model:  # it proposes after every chunk, and the scheduler must ignore some
                unusable = [1] * self._settings.num_speculative_tokens
                drafts |= {str(chunk.request): list(unusable) for chunk in batch.prefills if not chunk.samples}
            self._call("update_draft_token_ids", DraftTokenIds(list(drafts), list(drafts.values())))
        return finished

    def _report(self, scheduled: Any, sampled: dict[str, list[int]]) -> list[int]:
        """Give vLLM a step's tokens. Returns the requests that it finishes."""
        from vllm.v1.outputs import ModelRunnerOutput

        names = list(scheduled.num_scheduled_tokens)[::-1]  # a worker has an order of its own
        tokens = [list(sampled.get(name, ())) for name in names]
        by_client = self._call("update_from_output", scheduled, ModelRunnerOutput(names, tokens))
        sent = [item for outputs in by_client.values() for item in outputs.outputs]
        self._worker.check_delivery(sampled, {item.request_id: list(item.new_token_ids) for item in sent})
        return [
            self._finish(item.request_id, item.finish_reason.name) for item in sent if item.finish_reason is not None
        ]

    def _finish(self, name: str, reason: str) -> int:
        if self._settings.enable_prefix_caching and (turn := self._worker.next_turn(name)):
            self._check_next_turn(*turn)
        if reason != "LENGTH":
            raise Halt("output_length", int(name), f"it can end only by its length, and its finish_reason is {reason}")
        return self._forget(name)

    def _forget(self, name: str) -> int:
        index = self._worker.finish(name)
        self._contract.finish(name)
        if name in self._built.scheduler.requests:
            raise Halt("slots_conserved", index, "it has finished, and stays in the scheduler's `requests` for ever")
        return index

    def _check_next_turn(self, request: Request, prompt: list[int], computed: int) -> None:
        """Ask the cache what the next turn of a finished request would hit."""
        look_up = self._built.scheduler.kv_cache_manager.get_computed_blocks
        _, hit, *_ = guarded_call(f"{self._name}'s get_computed_blocks", look_up, self._vllm_request(request, prompt))
        if hit > computed:
            message = (
                f"it has finished with KV for {computed} tokens, and a prompt that goes on from its output would hit "
                f"{hit} in the prefix cache. The last sampled token has no KV"
            )
            raise Halt("prefix_content", request.index, message)

    def usage(self) -> Usage:
        if "_built" not in vars(self):
            return Usage(0, 0, 0)
        scheduler = self._built.scheduler
        running, waiting = scheduler.get_request_counts()
        free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        holders = tuple(map(int, scheduler.encoder_cache_manager.request_cached_ids))
        return Usage(running, waiting, self._settings.num_blocks - 1 - free, image_holders=holders)
