"""Speaks to the server. No message of its errors holds the API key."""

import asyncio
import ipaddress
import json
import math
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx

from sim.core.errors import InputError
from sim.io.documents import Document
from sim.live.probe.records import Answer, Token

_MOST_BYTES = 32 * 2**20  # of one answer
_LEAST_LOGPROB = -1e4


class ServerError(InputError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def root_of(url: str) -> httpx.URL:
    """A URL may be given with or without `http://`, `/v1` and a route."""
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 < (parsed.port or 80) < 2**16:
        raise InputError("URL: is not a server's address. Give one such as http://127.0.0.1:8000.")
    if parsed.userinfo or parsed.query:
        raise InputError("URL: has a password or a query. Leave them out, and give a key with --api-key.")
    return parsed.copy_with(
        path=re.sub(r"(/v1(/chat)?(/completions|/models)?)?/*$", "", parsed.path) or "/", fragment=None
    )


def _is_local(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


class Client:
    def __init__(self, url: str, api_key: str | None, timeout_s: float) -> None:
        root = root_of(url)
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise InputError("--api-key: has a space or a character that a header cannot carry. Check it.")
        self.url = str(root).rstrip("/")
        self.timeout_s = timeout_s
        self._api_key = api_key
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=None,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=not _is_local(root.host),  # for a proxy
        )

    async def close(self) -> None:
        await self._http.aclose()

    def scrubbed(self, text: str) -> str:
        return text.replace(self._api_key, "[the API key]") if self._api_key else text

    def _error(self, route: str, problem: str, status: int | None = None) -> ServerError:
        return ServerError(self.scrubbed(f"{self.url}{route}: {problem}"), status)

    def _quoted(self, text: str) -> str:
        return repr(" ".join(self.scrubbed(text).split())[:200])

    @asynccontextmanager
    async def _lines(
        self, route: str, body: Document | None = None
    ) -> AsyncIterator[tuple[AsyncIterator[str], asyncio.Timeout]]:
        """The lines of a good response, and the deadline, which the reader may put off."""
        try:
            async with asyncio.timeout(self.timeout_s) as deadline:
                async with self._http.stream("POST" if body else "GET", self.url + route, json=body) as response:
                    lines = self._limited(route, response)
                    if response.status_code != 200:
                        raise self._refusal(route, response.status_code, "".join([line async for line in lines]))
                    yield lines, deadline
        except TimeoutError:
            problem = f"gave nothing for {self.timeout_s:g} s. If the server is only slow, raise --timeout."
            raise self._error(route, problem) from None
        except httpx.ConnectError as error:
            raise self._error(route, f"cannot connect ({error}). Check the address, and that it runs.") from None
        except httpx.HTTPError as error:
            problem = f"the connection broke ({self._quoted(str(error))}). See the server's log."
            raise self._error(route, problem) from None

    async def _limited(self, route: str, response: httpx.Response) -> AsyncIterator[str]:
        """Only a line feed ends a line: JSON may hold other line breaks of Unicode as they are."""
        rest = b""
        size = 0
        async for piece in response.aiter_bytes():
            size += len(piece)
            if size > _MOST_BYTES:
                raise self._error(route, f"sent over {_MOST_BYTES >> 20} MiB for one request. Check the URL.")
            *lines, rest = (rest + piece).split(b"\n")
            for line in lines:
                yield line.decode(errors="replace")
        yield rest.decode(errors="replace")

    def _refusal(self, route: str, status: int, text: str) -> ServerError:
        fix = "See the server's log."
        if status in (401, 403):
            fix = "Give the server's key with --api-key."
        elif status in (404, 405, 501) or 300 <= status < 400:
            fix = "Give the address of a server with the OpenAI API."
        elif status in (429, 503):
            fix = "Wait until it is ready and idle, or lower --max-concurrency."
        return self._error(route, f"answered {status} {self._quoted(text)}. {fix}", status)

    def not_the_api(self, route: str, text: str) -> ServerError:
        return self._error(route, f"answered {self._quoted(text)}, which is not the OpenAI API. Check the URL.")

    async def get(self, route: str) -> str:
        async with self._lines(route) as (lines, _):
            return "\n".join([line async for line in lines])

    async def complete(self, route: str, body: Document) -> Answer:
        answer = Answer()
        chunks = 0
        other_lines = []
        start_s = time.perf_counter()
        async with self._lines(route, body) as (lines, deadline):
            async for line in lines:
                if not line.startswith("data:"):
                    other_lines.append(line)
                elif (data := line.removeprefix("data:").strip()) != "[DONE]" and self._read(route, data, answer):
                    answer.e2e_s = time.perf_counter() - start_s
                    answer.ttft_s = answer.ttft_s or answer.e2e_s
                    deadline.reschedule(asyncio.get_running_loop().time() + self.timeout_s)
                    chunks += 1
                    if chunks > 4 * body["max_tokens"] + 16:
                        raise self._error(route, "goes on past max_tokens. Check that it is the OpenAI API.")
        if not chunks and not answer.prompt_tokens:  # it did not stream
            self._read(route, "\n".join(other_lines), answer)
        answer.output_tokens = answer.output_tokens or len(answer.tokens) or chunks
        return answer

    def _read(self, route: str, data: str, answer: Answer) -> bool:
        """Adds an event to the answer. True if it brought output."""
        try:
            event = json.loads(data)
            if event.get("error"):
                raise self._error(route, f"failed with {self._quoted(str(event['error']))}. See the server's log.")
            if usage := event.get("usage"):
                answer.prompt_tokens = int(usage["prompt_tokens"])
                answer.output_tokens = int(usage["completion_tokens"])
                if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
                    answer.cached_tokens = int(cached)
            if not event["choices"]:
                return False
            choice = event["choices"][0]
            message = choice.get("delta") or choice.get("message") or {}
            text = choice.get("text") or message.get("content") or message.get("reasoning_content") or ""
            tokens = _tokens(choice.get("logprobs") or {})
            answer.text += text
            answer.tokens += tokens
        except ServerError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, IndexError, OverflowError, RecursionError):
            raise self.not_the_api(route, data) from None
        return bool(text or tokens)


def _tokens(logprobs: Document) -> list[Token]:
    """In the completions route's form, or in the chat route's, which llama.cpp gives on both."""
    if "content" in logprobs:
        return [
            _token(
                entry["token"],
                entry["logprob"],
                [(top["token"], top["logprob"]) for top in entry.get("top_logprobs") or ()],
            )
            for entry in logprobs["content"] or ()
        ]
    texts = logprobs.get("tokens") or []
    columns = zip(texts, logprobs.get("token_logprobs") or (), logprobs.get("top_logprobs") or [None] * len(texts))
    return [_token(text, logprob, list((top or {}).items())) for text, logprob, top in columns]


def _token(text: Any, logprob: Any, top: list[tuple[Any, Any]]) -> Token:
    def number(value: Any) -> float:
        return _LEAST_LOGPROB if value is None or math.isnan(value) else max(_LEAST_LOGPROB, min(0.0, float(value)))

    likeliest_last = sorted((number(value), str(other)) for other, value in top)  # two tokens may print alike
    return Token(str(text), number(logprob), {other: value for value, other in likeliest_last})
