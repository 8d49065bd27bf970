"""A whole probe: look at the server, say what will be sent, test, and measure."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from sim.core.errors import InputError
from sim.faults.catalogue import FAULTS
from sim.io.documents import Document
from sim.live.probe import latency, suspects
from sim.live.probe.client import Client, ServerError
from sim.live.probe.conditions import AS_PROMPT, CACHE_HIT, PRESSURE, Conditions
from sim.live.probe.prompts import Prompts
from sim.live.probe.records import Request, Trial, requests_in, tokens_in
from sim.live.probe.report import Finding, Report
from sim.live.probe.server import Budget, OverBudget, Server
from sim.live.probe.tokens import TokenTest
from sim.results.summary import FORMAT_VERSION

_SHORTEST_CONTEXT = 16
_FEW_PREEMPTIONS = 3


class Options(NamedTuple):
    url: str
    api_key: str | None
    model: str | None
    seed: int
    timeout_s: float
    max_model_len: int | None
    only: str | None
    dry_run: bool


def _why_stopped(budget: OverBudget, has_begun: bool) -> str:
    reached = f"{budget.args[0]} was reached"
    return f"{reached} part of the way" if has_begun else reached


class Probe:
    def __init__(self, options: Options, budget: Budget, say: Callable[[str], None]) -> None:
        self._options = options
        self._say = say
        self._server = Server(Client(options.url, options.api_key, options.timeout_s), budget)
        self._prompts = Prompts(options.seed)
        self._test = TokenTest(self._server)
        self._not_covered: dict[str, str] = {}
        self._cut_short: list[str] = []
        self._latency: list[Document] = []

    def run(self) -> Report | None:
        """None for a dry run."""
        return asyncio.run(self._run_and_close())

    async def _run_and_close(self) -> Report | None:
        try:
            return await self._run()
        finally:
            await self._server.client.close()

    async def _run(self) -> Report | None:
        options = self._options
        server = self._server
        await server.discover(options.model, options.max_model_len)
        if server.max_model_len < _SHORTEST_CONTEXT:
            raise InputError(
                f"max_model_len: is {server.max_model_len}, and a probe needs {_SHORTEST_CONTEXT}. Raise it."
            )
        self._say(self._planned_load())
        if options.dry_run:
            return None
        error = None
        findings: list[Finding] = []
        try:
            await server.negotiate()
            await self._prompts.measure(server)
            if options.only != "latency":
                await self._test_tokens()
                findings = await self._test.findings(may_send=True)
            if options.only != "tokens":
                await self._measure()
        except OverBudget as budget:
            raise InputError(f"{budget.args[0]}: is too small to take any answer alone and again. Raise it.") from None
        except ServerError as failure:
            if not self._test.outcomes:
                raise
            error = str(failure)
            findings = findings or await self._test.findings(may_send=False)
        return self._report(findings, error)

    def _planned_load(self) -> str:
        server = self._server
        budget = server.budget
        prompts = Prompts(self._options.seed)
        trials: list[Trial] = []
        if self._options.only != "latency":
            early, others = prompts.subjects(server.max_model_len)
            conditions = Conditions(server, prompts, early, others, self._options.seed).all()
            trials += [trial for condition in conditions for trial in condition.trials]
            trials.append([[Request.of(subject) for subject in early + others]] * 2)  # alone, and then as a prompt
        if self._options.only != "tokens":
            trials += [[load.requests] for load in latency.loads(server, prompts)]
        requests = min(budget.max_requests, sum(len(requests_in(trial)) for trial in trials))
        tokens = min(budget.max_tokens, sum(map(tokens_in, trials)))
        return server.client.scrubbed(
            f"Will send about {requests:,} requests and {tokens:,} tokens to {server.model} at {server.client.url}, "
            f"up to {budget.max_concurrency} at once. Narrowing a finding takes more. It stops at "
            f"{budget.max_requests:,} requests, {budget.max_tokens:,} tokens or {budget.seconds:g} s."
        )

    async def _test_tokens(self) -> None:
        server = self._server
        early, others = self._prompts.subjects(server.max_model_len)
        self._say("Taking each answer alone.")
        taken = []
        for subject in early + others:
            if subject in others and not server.budget.has_left(share=0.8, after=[[Request.of(subject)] * 2]):
                break
            await self._prompts.fit(server, subject)
            await self._test.take_alone(subject)
            taken.append(subject)
        for condition in Conditions(server, self._prompts, early, taken[len(early) :], self._options.seed).all():
            if not condition.trials:
                self._not_covered[condition.name] = condition.not_covered
                continue
            try:
                server.budget.check(condition.trials[0])
                self._say(f"Asking {condition.name}.")
                await self._test.run(condition)
            except OverBudget as budget:
                self._cut_short.append(condition.name)
                self._not_covered[condition.name] = _why_stopped(
                    budget, has_begun=condition.name in self._test.outcomes
                )
        if not self._test.outcomes:
            raise OverBudget("--max-requests, --max-tokens or --seconds")

    async def _measure(self) -> None:
        self._say("Measuring TTFT and TPOT.")
        for load in latency.loads(self._server, self._prompts):
            try:
                if (result := await latency.measure(self._server, load)) is None:
                    self._not_covered["latency"] = "the server does not stream"
                    return
                self._latency.append(result)
            except OverBudget as budget:
                self._not_covered["latency"] = _why_stopped(budget, has_begun=bool(self._latency))

    def _report(self, findings: list[Finding], error: str | None) -> Report:
        server = self._server
        test = self._test
        noise = test.noise()
        covered = test.covered()
        notes = []
        if test.outcomes and not server.has_logprobs:
            notes.append("The server gives no log-probabilities, so only texts were compared. That test is weaker.")
        if test.outcomes and not test.acceptance():
            self._not_covered["acceptance"] = "the server's metrics count no draft tokens"
        if self._cut_short and not all(finding["reproduced"] for finding in findings):
            notes.append("The budget ran out, so findings may not be narrowed to their fewest requests.")
        for row in covered:
            if not row["compared"]:
                self._not_covered[row["condition"]] = "no answer could be compared"
            elif row["condition"] == CACHE_HIT and row["cached_tokens"] == 0:
                self._not_covered[CACHE_HIT] = "the server reported no cached tokens"
            elif row["condition"] == PRESSURE and row["preemptions"] == 0:
                self._not_covered["preemption"] = "the server preempted no request, although its KV cache was filled"
            elif row["condition"] == PRESSURE and 0 < (row["preemptions"] or 0) < _FEW_PREEMPTIONS:
                notes.append(f"Preemptions under memory pressure: only {row['preemptions']}. Raise --max-concurrency.")
            elif row["condition"] == AS_PROMPT and row["cached_tokens"]:
                notes.append("The server ignores cache_salt, so most prompts were computed once, and then hit.")
        return Report(
            format_version=FORMAT_VERSION,
            kind="probe",
            passed=not findings and not error,
            url=server.client.url,
            model=server.model,
            seed=self._options.seed,
            max_concurrency=server.budget.max_concurrency,
            compared_by="nothing" if not test.outcomes else "logprobs" if server.has_logprobs else "text",
            noise=noise.logprob if test.outcomes else None,
            threshold=noise.threshold if test.outcomes else None,
            findings=findings,
            covered=covered,
            by_batch=test.by_batch(),
            fault_needs={name: FAULTS[name].needs for finding in findings for name in finding["faults"]},
            remedies=suspects.remedies({name for finding in findings for name in finding["faults"]}),
            cut_short=self._cut_short,
            not_covered=self._not_covered,
            acceptance=test.acceptance(),
            latency=self._latency,
            sent_requests=server.budget.requests,
            sent_tokens=server.budget.tokens,
            error=error,
            notes=notes,
        )
