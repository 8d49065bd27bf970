"""Runs the simulation at the pace of the clock, and hands each client its tokens."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from sim.assembly.setup import Setup
from sim.core.errors import log
from sim.core.records import Step
from sim.live.serve.metrics import Metrics
from sim.live.serve.simulation import LiveSimulation
from sim.workload.progress import RequestProgress
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats

_SLICE_S = 0.005  # of simulating, before the sockets get their turn
_MOST_LAG_S = 0.1  # past it, simulated time gives up catching the clock
_WARN_EVERY_S = 30
_WARN_FROM_S = 0.25


class EngineGone(Exception):
    """The engine has crashed, or the server is stopping."""


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    logits: Floats | None  # a row for each, in numeric mode and if they were asked for


class Stream:
    """One request's tokens, a step at a time."""

    def __init__(self, request: RequestProgress) -> None:
        self.request = request
        self.left = request.spec.output_len
        self.queue: asyncio.Queue[Tokens | None] = asyncio.Queue()

    async def __aiter__(self) -> AsyncIterator[Tokens]:
        while self.left or not self.queue.empty():
            if (tokens := await self.queue.get()) is None:
                raise EngineGone
            yield tokens


class LiveEngine:
    """Everything runs in the event loop's thread. Simulated time starts with the first request."""

    def __init__(self, setup: Setup, metrics: Metrics) -> None:
        self.simulation = LiveSimulation(setup, observers=[self])
        self.streams: dict[int, Stream] = {}
        self.is_up = True
        self.lost_s = 0.0  # by which simulated time has fallen behind the clock
        self._metrics = metrics
        self._origin_s: float | None = None
        self._timer: asyncio.Handle | None = None
        self._warned_at_s = -float(_WARN_EVERY_S)

    def _now_ns(self) -> int:
        if self._origin_s is None:
            self._origin_s = time.monotonic()
        return int((time.monotonic() - self._origin_s - self.lost_s) * 1e9)

    def submit(self, spec: RequestSpec) -> Stream:
        """If its request has a `reason`, it was refused."""
        spec.arrival_ns = self._now_ns()
        stream = Stream(self.simulation.submit(spec))
        if not stream.request.reason:
            self.streams[stream.request.index] = stream
            self._wake_for_next_event()
        return stream

    def leave(self, stream: Stream, at_stop_string: bool = False) -> None:
        """Aborts its request, unless that has ended."""
        if self.streams.get(stream.request.index) is stream:
            del self.streams[stream.request.index]
            self.simulation.abort(stream.request, self._now_ns())
            if at_stop_string:
                self.simulation.count_as_completed(stream.request)
                self._metrics.on_finish(stream.request, "stop")
            else:
                self._metrics.on_abort()
            self._wake_for_next_event()

    def shut_down(self) -> None:
        self.is_up = False
        for stream in list(self.streams.values()):
            self.leave(stream)
            stream.queue.put_nowait(None)

    def on_step(self, step: Step) -> None:
        emitted = 0
        live = [chunk for chunk in step.batch.decodes if chunk.draft_rows and chunk.request in self.streams]
        for index, ids in step.output.tokens.items():
            if stream := self.streams.get(index):
                ids = ids[: stream.left]
                if stream.left == stream.request.spec.output_len:
                    self._metrics.on_first_token(stream.request)
                emitted += len(ids)
                stream.left -= len(ids)
                stream.queue.put_nowait(Tokens(ids, step.output.logits.get(index)))
                if not stream.left:
                    del self.streams[index]
                    self._metrics.on_finish(stream.request, "length")
        self._metrics.on_step(step, emitted, live)

    def _wake_for_next_event(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (next_ns := self.simulation.next_event_ns) is not None:
            self._timer = asyncio.get_running_loop().call_later(max(0, next_ns - self._now_ns()) / 1e9, self._advance)

    def _advance(self) -> None:
        simulation = self.simulation
        now_ns = self._now_ns()
        if (next_ns := simulation.next_event_ns) is not None and now_ns - next_ns > _MOST_LAG_S * 1e9:
            self._fall_behind((now_ns - next_ns) / 1e9)
            now_ns = next_ns
        until_s = time.monotonic() + _SLICE_S
        while next_ns is not None and next_ns <= now_ns and time.monotonic() < until_s:
            simulation.step()
            next_ns = simulation.next_event_ns
        if simulation.has_crashed:
            self.shut_down()
        self._wake_for_next_event()

    def _fall_behind(self, seconds: float) -> None:
        self.lost_s += seconds
        self._metrics.on_lag(seconds)
        if self.lost_s > _WARN_FROM_S and time.monotonic() > self._warned_at_s + _WARN_EVERY_S:
            self._warned_at_s = time.monotonic()
            fix = "Send less load, or set mode: timing" if self.simulation.numeric else "Send less load"
            log.warning(
                f"The server cannot keep up with the clock, and has lost {self.lost_s:.1f} s. Clients see it slower "
                f"than the prediction. {fix}."
            )
