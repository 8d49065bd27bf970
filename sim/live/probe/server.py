"""Finds out what a server can do, and sends it trials within a budget."""

import asyncio
import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from sim.io.documents import Document
from sim.live.probe.client import Client, ServerError
from sim.live.probe.records import Answer, Drafts, Request, Trial, requests_in, tokens_in

T = TypeVar("T")
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
_FIRST_CONTACT_S = 15
_ASSUMED_LENGTH = 2048
_OPTIONS = ("logprobs", "stream_options", "ignore_eos", "repetition_penalty", "cache_salt")
_HELLO = Request("The fox ran", 11, 2)
_TOP_LOGPROBS = 5


class OverBudget(Exception):
    """Its argument is the flag that sets the budget."""


@dataclass
class Budget:
    max_requests: int
    max_tokens: int
    seconds: float
    max_concurrency: int
    requests: int = 0
    tokens: int = 0
    started_s: float = field(default_factory=time.monotonic)

    def check(self, trial: Trial) -> None:
        if self.requests + len(requests_in(trial)) > self.max_requests:
            raise OverBudget("--max-requests")
        if self.tokens + tokens_in(trial) > self.max_tokens:
            raise OverBudget("--max-tokens")
        if time.monotonic() > self.started_s + self.seconds:
            raise OverBudget("--seconds")

    def spend(self, trial: Trial) -> None:
        self.check(trial)
        self.requests += len(requests_in(trial))
        self.tokens += tokens_in(trial)

    def has_left(self, share: float, after: Trial) -> bool:
        """Whether this share of every limit would be left after that trial."""
        used = (
            (self.requests + len(requests_in(after))) / self.max_requests,
            (self.tokens + tokens_in(after)) / self.max_tokens,
            (time.monotonic() - self.started_s) / self.seconds,
        )
        return max(used) <= 1 - share


async def all_or_none(work: Iterable[Awaitable[T]]) -> list[T]:
    """If one fails, the others are cancelled, and so their requests are aborted."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class Counters(NamedTuple):
    """From `/metrics`. Each is None if the server has no such metric."""

    drafts: Drafts | None = None
    rounds: float | None = None
    preemptions: float | None = None

    def since(self, before: "Counters") -> "Counters":
        def minus(now: float | None, then: float | None) -> float | None:
            return None if now is None else now - (then or 0)

        accepted, drafted = before.drafts or Drafts()
        drafts = self.drafts and Drafts(self.drafts.accepted - accepted, self.drafts.drafted - drafted)
        return Counters(drafts, minus(self.rounds, before.rounds), minus(self.preemptions, before.preemptions))


class Server:
    def __init__(self, client: Client, budget: Budget) -> None:
        self.client = client
        self.budget = budget
        self.model = ""
        self.engine = ""  # as its metrics or its list of models name it
        self.max_model_len = _ASSUMED_LENGTH
        self.block_size: int | None = None
        self.pool_tokens: int | None = None
        self.route = COMPLETIONS
        self.options: set[str] = set(_OPTIONS)
        self.has_logprobs = False
        self._has_metrics = True

    async def discover(self, model: str | None, max_model_len: int | None) -> None:
        """Reads its list of models and its metrics, which puts no load on it."""
        timeout_s = self.client.timeout_s
        self.client.timeout_s = min(timeout_s, _FIRST_CONTACT_S)
        entry = await self._model_entry(model)
        self.model = model or str(entry["id"])
        self.engine = str(entry.get("owned_by", ""))
        meta = entry.get("meta")  # llama.cpp's
        lengths = [max_model_len, entry.get("max_model_len"), meta.get("n_ctx") if isinstance(meta, dict) else None]
        self.max_model_len = next((n for n in lengths if isinstance(n, int) and n > 0), _ASSUMED_LENGTH)
        await self.counters()
        self.client.timeout_s = timeout_s

    async def _model_entry(self, model: str | None) -> Document:
        try:
            text = await self.client.get("/v1/models")
        except ServerError as error:
            if model and error.status == 404:
                return {}
            raise
        try:
            entries = {str(entry["id"]): dict(entry) for entry in json.loads(text)["data"]}
            return entries.get(model, {}) if model else next(iter(entries.values()))
        except (ValueError, TypeError, KeyError, StopIteration, RecursionError):
            raise self.client.not_the_api("/v1/models", text) from None

    async def counters(self) -> Counters:
        totals: Counter[str] = Counter()
        try:
            families = text_string_to_metric_families(await self.client.get("/metrics")) if self._has_metrics else ()
            for sample in (sample for family in families for sample in family.samples):
                engine, _, name = sample.name.rpartition(":")
                if math.isfinite(sample.value):
                    totals[name] += sample.value  # type: ignore[assignment]
                if engine in ("vllm", "fastdeploy", "sglang"):
                    self.engine = engine
                if name == "cache_config_info":
                    self._read_cache_config(sample.labels)
        except (ServerError, ValueError):
            self._has_metrics = False
            return Counters()
        drafted = totals.get("spec_decode_num_draft_tokens_total")
        drafts = None if drafted is None else Drafts(totals["spec_decode_num_accepted_tokens_total"], drafted)
        return Counters(drafts, totals.get("spec_decode_num_drafts_total"), totals.get("num_preemptions_total"))

    def _read_cache_config(self, labels: dict[str, str]) -> None:
        size = labels.get("block_size", "")
        blocks = labels.get("num_gpu_blocks") or labels.get("total_block_num", "")
        if size.isdecimal() and blocks.isdecimal() and int(size) * int(blocks):
            self.block_size = int(size)
            self.pool_tokens = int(size) * int(blocks)

    async def negotiate(self) -> None:
        """Finds the route and the options that it takes, with a few tiny requests."""
        try:
            answer = await self._hello()
        except ServerError as error:
            if error.status not in (400, 404, 422, 500, 501):
                raise
            answer = await self._negotiate_one_by_one()
        self.has_logprobs = bool(answer.tokens)
        with suppress(ServerError):  # vLLM refuses a priority unless its policy uses it
            await self._hello(_HELLO._replace(priority=1))
            self.options.add("priority")

    async def _negotiate_one_by_one(self) -> Answer:
        self.options = set()
        try:
            answer = await self._hello()
        except ServerError as error:
            if error.status != 404:
                raise
            self.route = CHAT
            answer = await self._hello()
        for option in _OPTIONS:
            self.options.add(option)
            try:
                answer = await self._hello()
            except ServerError:
                self.options.remove(option)
        return answer

    async def _hello(self, request: Request = _HELLO) -> Answer:
        (answer,) = await self.send([[request]])
        assert answer
        return answer

    async def send(self, trial: Trial, with_logprobs: bool = True) -> list[Answer | None]:
        """An answer for each request, or None if its client left. Salts keep earlier trials out of the prefix cache."""
        self.budget.spend(trial)
        nonce = secrets.token_hex(8)
        answers: list[Answer | None] = []
        for wave in trial:
            answers += await self._send_wave(wave, nonce, with_logprobs)
        return answers

    async def _send_wave(self, wave: Sequence[Request], nonce: str, with_logprobs: bool) -> list[Answer | None]:
        clients = asyncio.Semaphore(self.budget.max_concurrency)

        async def send_one(request: Request) -> Answer | None:
            await asyncio.sleep(request.delay_s)
            async with clients:
                with suppress(TimeoutError):
                    async with asyncio.timeout(request.leave_after_s):
                        return await self.client.complete(self.route, self._body(request, nonce, with_logprobs))
            return None

        return await all_or_none(map(send_one, wave))

    def _body(self, request: Request, nonce: str, with_logprobs: bool) -> Document:
        body: Document = {"model": self.model, "max_tokens": request.output_len, "temperature": 0, "stream": True}
        optional: dict[str, Document] = {
            "logprobs": {"logprobs": _TOP_LOGPROBS},
            "stream_options": {"stream_options": {"include_usage": True}},
            "ignore_eos": {"ignore_eos": True},
            "repetition_penalty": {"repetition_penalty": 1.0},  # a model's own default may differ
            "cache_salt": {"cache_salt": secrets.token_hex(8) if request.cache is None else f"{nonce}-{request.cache}"},
        }
        if self.route == CHAT:
            body["messages"] = [{"role": "user", "content": request.prompt}]
            optional["logprobs"] = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        else:
            body["prompt"] = request.prompt
        for option in self.options & optional.keys():
            if with_logprobs or option != "logprobs":
                body |= optional[option]
        if self.engine == "llamacpp":  # it has no salt
            body["cache_prompt"] = request.cache is not None
        if request.priority:
            body["priority"] = request.priority
        return body
