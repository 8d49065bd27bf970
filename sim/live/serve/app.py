"""The routes."""

import hmac
import time
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from sim.core import limits
from sim.io.documents import Document
from sim.live.serve.api import ApiError, Chat, Completion, parse
from sim.live.serve.engine import LiveEngine
from sim.live.serve.intake import Intake
from sim.live.serve.metrics import Metrics
from sim.live.serve.reply import GONE, Reply


class ApiSettings(NamedTuple):
    model: str  # the name that it serves under
    api_key: str | None
    max_requests: int  # open at once


class Routes:
    def __init__(self, engine: LiveEngine, intake: Intake, metrics: Metrics, settings: ApiSettings) -> None:
        self._engine = engine
        self._intake = intake
        self._metrics = metrics
        self._settings = settings
        self._started = int(time.time())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
        ]
        return Starlette(
            routes=routes, exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error)
        )

    def _authorise(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self._settings.api_key and not hmac.compare_digest(given, f"Bearer {self._settings.api_key}".encode()):
            raise ApiError(401, "The API key is missing or wrong. Send it as a Bearer token.", code="invalid_api_key")

    async def _completions(self, request: Request) -> Response:
        return self._answer(parse(Completion, await self._body(request)))

    async def _chat(self, request: Request) -> Response:
        return self._answer(parse(Chat, await self._body(request)))

    async def _body(self, request: Request) -> bytes:
        self._authorise(request)
        self._require_room(1)
        declared = int(request.headers.get("content-length", 0))
        data = bytearray()
        if declared <= limits.BODY_BYTES:
            async for piece in request.stream():
                data += piece
                if len(data) > limits.BODY_BYTES:
                    break
        if max(declared, len(data)) > limits.BODY_BYTES:
            raise ApiError(413, f"The body is over the limit of {limits.BODY_BYTES >> 20} MiB. Send a shorter one.")
        return bytes(data)

    def _require_room(self, requests: int) -> None:
        if not self._engine.is_up:
            raise ApiError(GONE.status, str(GONE))
        if len(self._engine.streams) + requests > self._settings.max_requests:
            message = f"The queue is at its limit of {self._settings.max_requests:,} open requests. Try again later."
            raise ApiError(429, message, code="queue_full")

    def _answer(self, body: Completion | Chat) -> Response:
        specs = self._intake.specs(body)
        self._require_room(len(specs))
        streams = list(map(self._engine.submit, specs))
        if reasons := [stream.request.reason for stream in streams if stream.request.reason]:
            for stream in streams:
                self._engine.leave(stream)
            raise ApiError(400, f"The request cannot run: {reasons[0]}.", "prompt")
        return Reply(self._engine, body.model or self._settings.model, body, streams)

    def _description(self) -> Document:
        length = self._engine.simulation.setup.settings("both").max_model_len
        named = {"id": self._settings.model, "object": "model", "created": self._started, "owned_by": "mixstep"}
        return named | {"root": self._settings.model, "max_model_len": length}

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._description()]})

    async def _model(self, request: Request) -> Response:
        self._authorise(request)
        if request.path_params["name"] != self._settings.model:
            raise ApiError(404, f"Only {self._settings.model} is served.", "model", "model_not_found")
        return JSONResponse(self._description())

    async def _health(self, request: Request) -> Response:
        return Response(status_code=200 if self._engine.is_up else 503)

    async def _prometheus(self, request: Request) -> Response:
        replicas = [engine.replica for engine in self._engine.simulation.engines]
        usages = [replica.parts.scheduler.usage() for replica in replicas]
        text = self._metrics.text(usages, sum(replica.settings.num_blocks for replica in replicas))
        return Response(text, media_type=CONTENT_TYPE_LATEST)


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}. See /v1/completions and /v1/chat/completions.")
    if not isinstance(error, ApiError):
        error = ApiError(400, "The client left before its body had come.")
    return JSONResponse(error.body, error.status)
