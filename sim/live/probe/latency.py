"""TTFT and TPOT at a few loads, as results of `vllm bench serve`, which `calibrate` reads."""

import secrets
from statistics import fmean
from typing import NamedTuple

from sim.io.documents import Document
from sim.live.probe.prompts import Prompts
from sim.live.probe.records import Answer, Request
from sim.live.probe.server import Server, all_or_none

_ROUNDS = 2  # requests from each client
_OUTPUT_TOKENS = 48


class Load(NamedTuple):
    """A closed loop."""

    clients: int
    requests: list[Request]


def loads(server: Server, prompts: Prompts) -> list[Load]:
    """Batch and context vary apart, so that a fit can tell their costs apart."""
    most = server.budget.max_concurrency
    output_len = min(_OUTPUT_TOKENS, server.max_model_len // 2)
    longest = server.max_model_len - output_len - 2
    wanted = ((1, 128), (1, 2048), (4, 512), (8, 2048), (most, 128), (most // 2, 768))
    sizes = dict.fromkeys((max(1, min(clients, most)), min(tokens, longest)) for clients, tokens in wanted)
    return [
        Load(clients, [_unseen(prompts.filler(tokens, output_len)) for _ in range(_ROUNDS * clients)])
        for clients, tokens in sizes
    ]


def _unseen(request: Request) -> Request:
    """A server without salts may hold this prompt from an earlier probe."""
    return request._replace(prompt=f"{secrets.token_hex(2)} {request.prompt[8:]}")


async def measure(server: Server, load: Load) -> Document | None:
    """None if the server does not stream."""
    server.budget.check([load.requests])
    waiting = list(load.requests)
    sent: list[tuple[Request, Answer]] = []

    async def client() -> None:
        while waiting:
            request = waiting.pop()
            (answer,) = await server.send([[request]], with_logprobs=False)
            assert answer
            sent.append((request, answer))

    before = await server.counters()
    await all_or_none([client() for _ in range(load.clients)])
    counters = (await server.counters()).since(before)
    answers = [answer for _, answer in sent]
    if not any(answer.tpot_s for answer in answers):
        return None
    result: Document = {
        "backend": server.engine,
        "model_id": server.model,
        "max_concurrency": load.clients,
        "completed": len(answers),
        "input_lens": [answer.prompt_tokens or request.input_len for request, answer in sent],
        "output_lens": [answer.output_tokens for answer in answers],
        "mean_ttft_ms": 1e3 * fmean(answer.ttft_s for answer in answers),
        "mean_tpot_ms": 1e3 * fmean(answer.tpot_s for answer in answers if answer.tpot_s),
    }
    if counters.drafts and counters.rounds:
        result["spec_decode_acceptance_length"] = 1 + counters.drafts.accepted / counters.rounds
    return result
