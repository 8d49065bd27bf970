"""The answer to one request, whole or as server-sent events."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from sim.io.documents import Document
from sim.live.serve.api import ApiError, Chat, Completion, StreamOptions
from sim.live.serve.engine import EngineGone, LiveEngine, Stream
from sim.live.serve.intake import asked_tokens, top_logprobs
from sim.live.serve.text import Detokenizer, Logprob, Stops

GONE = ApiError(503, "The engine has stopped.")
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Delta(NamedTuple):
    text: str
    logprobs: list[Logprob]
    finish_reason: str | None
    offset: int  # of its text in the choice's


class Reply(Response):
    """If the client leaves before it has ended, its requests are aborted."""

    def __init__(self, engine: LiveEngine, model: str, body: Completion | Chat, streams: Sequence[Stream]) -> None:
        self._engine = engine
        self._body = body
        self._streams = streams
        self._is_chat = isinstance(body, Chat)
        self._top = top_logprobs(body)
        numeric = engine.simulation.numeric
        self._detokenizers = [Detokenizer(numeric.model if numeric else None, self._top) for _ in streams]
        kind = "text_completion"
        if self._is_chat:
            kind = "chat.completion.chunk" if body.stream else "chat.completion"
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.ensure_future(
            self._stream(send) if self._body.stream else self._whole(scope, receive, send)
        )
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
            for stream in self._streams:
                self._engine.leave(stream)

    async def _deltas(self, index: int) -> AsyncIterator[Delta]:
        stream = self._streams[index]
        detokenizer = self._detokenizers[index]
        stops = Stops(self._body.stops)
        ends_by_itself = not asked_tokens(self._body) and not self._body.ignore_eos
        offset = 0
        async for tokens in stream:
            is_last = detokenizer.count + len(tokens.ids) == stream.request.spec.output_len
            text, logprobs = detokenizer.write(tokens, is_last)
            text = stops.pass_on(text, is_last)
            if stops.found:
                self._engine.leave(stream, at_stop_string=True)
                yield Delta(text, logprobs, "stop", offset)
                return
            yield Delta(text, logprobs, ("stop" if ends_by_itself else "length") if is_last else None, offset)
            offset += len(text)

    async def _for_each_choice(self, work: Callable[[int], Awaitable[None]]) -> bool:
        """False if the engine stopped."""
        results = await asyncio.gather(*map(work, range(len(self._streams))), return_exceptions=True)
        for result in results:
            if result and not isinstance(result, EngineGone):
                raise result
        return not any(results)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        choices: list[Document] = [{} for _ in self._streams]

        async def collect(index: int) -> None:
            deltas = [delta async for delta in self._deltas(index)]
            text = "".join(delta.text for delta in deltas)
            logprobs = [logprob for delta in deltas for logprob in delta.logprobs]
            choices[index] = self._choice(index, Delta(text, logprobs, deltas[-1].finish_reason, 0), "message", True)

        if await self._for_each_choice(collect):
            await JSONResponse({**self._head, "choices": choices, "usage": self._usage()})(scope, receive, send)
        else:
            await JSONResponse(GONE.body, GONE.status)(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        options = self._body.stream_options or StreamOptions()
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})

        def event(document: object) -> Awaitable[None]:
            data = b"data: " + msgspec.json.encode(document) + b"\n\n"
            return send({"type": "http.response.body", "body": data, "more_body": True})

        async def pass_on(index: int) -> None:
            is_first = True
            async for delta in self._deltas(index):
                chunk = {**self._head, "choices": [self._choice(index, delta, "delta", is_first)]}
                if options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                await event(chunk)
                is_first = False

        if not await self._for_each_choice(pass_on):
            await event(GONE.body)
        elif options.include_usage:
            await event({**self._head, "choices": [], "usage": self._usage()})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    def _choice(self, index: int, delta: Delta, key: str, with_role: bool) -> Document:
        choice: Document = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason}
        if self._is_chat:
            choice[key] = {"role": "assistant", "content": delta.text} if with_role else {"content": delta.text}
        else:
            choice["text"] = delta.text
        if self._top is not None:
            choice["logprobs"] = _chat_logprobs(delta) if self._is_chat else _completion_logprobs(delta)
        return choice

    def _usage(self) -> Document:
        prompts = [stream.request for stream in self._streams[:: self._body.n or 1]]
        prompt_tokens = sum(request.spec.input_len for request in prompts)
        completion_tokens = sum(detokenizer.count for detokenizer in self._detokenizers)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in prompts)},
        }


def _completion_logprobs(delta: Delta) -> Document:
    offsets = accumulate((len(entry.token) for entry in delta.logprobs), initial=delta.offset)
    tops: list[dict[str, float]] = [{} for _ in delta.logprobs]
    for entry, top in zip(delta.logprobs, tops):
        for token, logprob in [*entry.top, (entry.token, entry.logprob)]:
            top.setdefault(token, logprob)  # two tokens may print alike
    return {
        "tokens": [entry.token for entry in delta.logprobs],
        "token_logprobs": [entry.logprob for entry in delta.logprobs],
        "top_logprobs": tops,
        "text_offset": list(offsets)[:-1],
    }


def _chat_logprobs(delta: Delta) -> Document:
    def described(token: str, logprob: float) -> Document:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    content = [
        described(entry.token, entry.logprob) | {"top_logprobs": [described(*other) for other in entry.top]}
        for entry in delta.logprobs
    ]
    return {"content": content}
