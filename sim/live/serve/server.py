"""Listens until it is stopped, and then returns the result of the run."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import uvicorn

from sim.assembly.setup import resolve
from sim.core.errors import InputError, log
from sim.live.serve.app import ApiSettings, Routes
from sim.live.serve.engine import LiveEngine
from sim.live.serve.intake import Intake
from sim.live.serve.metrics import Dialect, Metrics
from sim.live.serve.text import Encode, estimate_tokens
from sim.models.checkpoint import load_tokenizer
from sim.results.result import Result
from sim.scenario.schema import Scenario, Workload

_BACKLOG = 4096
_LOST_SHARE = 0.01  # of the run, from which a note says that it could not keep up


class Options(NamedTuple):
    host: str
    port: int
    api_key: str | None
    max_requests: int
    model_name: str | None
    tokenizer: str | None
    metrics: Dialect | None


class _Server(uvicorn.Server):
    """Ends open requests as soon as it is told to stop, and stops if the engine does."""

    def __init__(self, config: uvicorn.Config, engine: LiveEngine) -> None:
        super().__init__(config)
        self._engine = engine

    async def on_tick(self, counter: int) -> bool:
        stopping = await super().on_tick(counter) or not self._engine.is_up
        if stopping:
            self._engine.shut_down()
        return stopping


def serve(scenario: Scenario, options: Options, ready: Callable[[str, str], None]) -> Result | None:
    """`ready` is told the model's name and the URL. Returns None if no request came."""
    if unused := scenario.workload.changed(*(name for name in Workload.model_fields if name != "output_len")):
        log.warning(f"workload: {', '.join(unused)} not modelled by serve, whose clients send the requests.")
    workload = Workload(output_len=scenario.workload.output_len)
    setup = resolve(scenario.model_copy(update={"workload": workload}))
    name = options.model_name or setup.deployment.model.name
    dialect: Dialect = options.metrics or ("fastdeploy" if setup.scenario.engine.scheduler == "fastdeploy" else "vllm")
    metrics = Metrics(dialect, name, setup.settings("both"))
    engine = LiveEngine(setup, metrics)
    simulation = engine.simulation
    model = simulation.numeric.model if simulation.numeric else None
    if model and options.tokenizer:
        raise InputError("--tokenizer: numeric mode uses the numeric model's own. Leave it out, or set mode: timing.")
    intake = Intake(setup, model, model.encode if model else _encoder(options.tokenizer, simulation.notes))
    app = Routes(engine, intake, metrics, ApiSettings(name, options.api_key, options.max_requests)).app()
    config = uvicorn.Config(app, log_level="error", access_log=False, lifespan="off", timeout_graceful_shutdown=2)
    server = _Server(config, engine)

    def stop(number: int, frame: FrameType | None) -> None:
        server.should_exit = True

    with ExitStack() as stack:
        listener = stack.enter_context(_listen(options))
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again when it has stopped
            stack.callback(signal.signal, number, signal.signal(number, stop))
        for note in simulation.notes:
            log.info(note)
        host, port = listener.getsockname()[:2]
        ready(name, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        with simulation.serving():
            asyncio.run(server.serve([listener]))
    return _result(engine) if simulation.requests else None


def _encoder(tokenizer: str | None, notes: list[str]) -> Encode:
    if tokenizer:
        return load_tokenizer(str(Path(tokenizer).resolve()) if Path(tokenizer).exists() else tokenizer)
    notes.append("The tokens of a text prompt are estimated. For exact counts, give --tokenizer.")
    return estimate_tokens


def _listen(options: Options) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"--host {options.host} --port {options.port}: {reason}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a first token could wait 40 ms for an ACK
    return listener


def _result(engine: LiveEngine) -> Result:
    simulation = engine.simulation
    simulation.setup.scenario.workload = Workload(trace="requests.csv")  # beside the saved scenario
    span_s = max(request.last_token_ns for request in simulation.requests) / 1e9
    if engine.lost_s > _LOST_SHARE * span_s:
        simulation.notes.append(
            f"The server could not keep up with the clock, and lost {engine.lost_s:.1f} s. These are simulated times."
        )
    return Result(simulation)
