"""Takes each answer alone and under each condition, and turns what differs into findings."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from sim.live.probe import suspects
from sim.live.probe.acceptance import Acceptance, acceptance_in
from sim.live.probe.client import ServerError
from sim.live.probe.comparing import Difference, Noise, compare
from sim.live.probe.conditions import BATCH, Condition
from sim.live.probe.records import Drafts, Request, Subject, Trial, requests_in
from sim.live.probe.report import AcceptanceRow, BatchRow, Covered, Finding, listed
from sim.live.probe.server import OverBudget, Server

_SHORTEST_STEP_S = 0.008
_SHRINK_RUNS = 12  # for one finding
_SHRINK_STEPS = 2500  # all findings together take at most so many of the server's steps


class Outcome(NamedTuple):
    trial: Trial
    differences: list[Difference]
    acceptance: Acceptance | None
    preemptions: float | None
    cached_tokens: int | None


class TokenTest:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.outcomes: dict[str, list[Outcome]] = {}  # by condition
        self.speculates: bool | None = None
        self._step_s = _SHORTEST_STEP_S

    async def take_alone(self, subject: Subject) -> None:
        before = await self._server.counters()
        (answer,) = await self._server.send([[Request.of(subject)]])
        counters = (await self._server.counters()).since(before)
        assert answer
        subject.alone = answer
        self._step_s = max(_SHORTEST_STEP_S, answer.tpot_s)
        subject.drafts_alone = counters.drafts or Drafts()
        if counters.drafts or counters.preemptions is not None:
            self.speculates = bool(self.speculates or subject.drafts_alone.drafted)

    async def run(self, condition: Condition) -> None:
        for trial in condition.trials:
            outcome = await self._run_trial(trial)
            self.outcomes.setdefault(condition.name, []).append(outcome)

    async def _run_trial(self, trial: Trial) -> Outcome:
        before = await self._server.counters()
        answers = await self._server.send(trial)
        counters = (await self._server.counters()).since(before)
        found = [
            compare(request, answer)
            for request, answer in zip(requests_in(trial), answers)
            if request.subject and answer
        ]
        cached = [answer.cached_tokens for answer in answers if answer and answer.cached_tokens is not None]
        return Outcome(
            trial=trial,
            differences=[difference for difference in found if difference],
            acceptance=acceptance_in(trial, counters.drafts),
            preemptions=counters.preemptions,
            cached_tokens=sum(cached) if cached else None,
        )

    def _differences(self, condition: str) -> list[Difference]:
        return [difference for outcome in self.outcomes[condition] for difference in outcome.differences]

    def noise(self) -> Noise:
        return Noise.of({name: self._differences(name) for name in self.outcomes}, self._server.has_logprobs)

    async def findings(self, may_send: bool) -> list[Finding]:
        noise = self.noise()
        wrong = {name: noise.beyond(self._differences(name)) for name in self.outcomes}
        if not noise.is_decisive([difference for found in wrong.values() for difference in found]):
            wrong = {}
        shrink_s = _SHRINK_STEPS * self._step_s if may_send else 0
        deadline_s = time.monotonic() + shrink_s
        findings = [await self._wrong_tokens(name, found, noise, deadline_s) for name, found in wrong.items() if found]
        falling = [
            (name, outcome)
            for name, outcomes in self.outcomes.items()
            for outcome in outcomes
            if outcome.acceptance and outcome.acceptance.falls_clearly and not noise.shows_in(outcome.differences)
        ]
        if falling:  # in a wrong text, acceptance may fall too
            findings.append(await self._falling_acceptance(*falling[0], deadline_s))
        return findings

    async def _wrong_tokens(self, name: str, wrong: Sequence[Difference], noise: Noise, deadline_s: float) -> Finding:
        def is_wrong(outcome: Outcome) -> bool:
            return noise.shows_in(outcome.differences) is not None

        failed = [outcome for outcome in self.outcomes[name] if any(d in wrong for d in outcome.differences)]
        first = min(failed, key=lambda outcome: (not is_wrong(outcome), len(requests_in(outcome.trial))))
        smallest = await self._shrunk(first, is_wrong, deadline_s)
        worst = noise.shows_in(smallest.differences) or wrong[0]
        message = f"{len(wrong)} of {len(self._differences(name))} answers differ from those taken alone"
        if noise.threshold is None:
            message += f", earlier than rounding explains. One parts at output token {worst.position}"
        else:
            message += f". In one, at output token {worst.position}, a log-probability moved by {worst.logprob:.3g}"
        preempted = None if smallest.preemptions is None else smallest.preemptions > 0
        return Finding(
            kind="tokens",
            condition=name,
            message=message,
            alone=worst.alone if worst.parted else None,
            text=worst.text if worst.parted else None,
            requests=listed(smallest.trial),
            reproduced=smallest is not first,
            faults=suspects.of_wrong_tokens(name, preempted, self.speculates),
        )

    async def _falling_acceptance(self, name: str, first: Outcome, deadline_s: float) -> Finding:
        smallest = await self._shrunk(first, lambda o: bool(o.acceptance and o.acceptance.falls_clearly), deadline_s)
        assert smallest.acceptance
        seen, alone, _ = smallest.acceptance
        return Finding(
            kind="acceptance",
            condition=name,
            message=f"acceptance falls to {seen.rate:.1%}, from {alone.rate:.1%} for the same prompts alone",
            alone=None,
            text=None,
            requests=listed(smallest.trial),
            reproduced=smallest is not first,
            faults=list(suspects.OF_ACCEPTANCE),
        )

    async def _shrunk(self, outcome: Outcome, shows: Callable[[Outcome], bool], deadline_s: float) -> Outcome:
        """Drops halves of its requests, then quarters and so on, for as long as the finding comes back."""
        first = outcome
        size = len(requests_in(outcome.trial))
        runs = 0
        with suppress(OverBudget, ServerError):
            while size > 1:
                size = (size + 1) // 2
                for start in reversed(range(0, len(requests_in(outcome.trial)), size)):
                    smaller = _without(outcome.trial, range(start, start + size))
                    if (
                        runs < _SHRINK_RUNS
                        and time.monotonic() < deadline_s
                        and any(s.subject for s in requests_in(smaller))
                    ):
                        runs += 1
                        if shows(again := await self._run_trial(smaller)):
                            outcome = again
            if (
                outcome is first
                and time.monotonic() < deadline_s
                and shows(again := await self._run_trial(first.trial))
            ):
                outcome = again
        return outcome

    def covered(self) -> list[Covered]:
        noise = self.noise()
        rows = []
        for name, outcomes in self.outcomes.items():
            differences = self._differences(name)
            preemptions = [round(outcome.preemptions) for outcome in outcomes if outcome.preemptions is not None]
            cached = [outcome.cached_tokens for outcome in outcomes if outcome.cached_tokens is not None]
            largest = max((difference.logprob for difference in differences), default=None)
            rows.append(
                Covered(
                    condition=name,
                    requests=sum(len(requests_in(outcome.trial)) for outcome in outcomes),
                    compared=len(differences),
                    tokens=sum(difference.tokens for difference in differences),
                    wrong=len(noise.beyond(differences)),
                    largest_difference=largest if self._server.has_logprobs else None,
                    preemptions=sum(preemptions) if preemptions else None,
                    cached_tokens=sum(cached) if cached else None,
                )
            )
        return rows

    def by_batch(self) -> list[BatchRow]:
        by_size: dict[int, list[Difference]] = {}
        for outcome in self.outcomes.get(BATCH, []):
            by_size.setdefault(len(requests_in(outcome.trial)), []).extend(outcome.differences)
        noise = self.noise()
        has_logprobs = self._server.has_logprobs
        return [
            BatchRow(
                requests=size,
                compared=len(differences),
                wrong=len(noise.beyond(differences)),
                largest_difference=max((d.logprob for d in differences), default=None) if has_logprobs else None,
            )
            for size, differences in by_size.items()
        ]

    def acceptance(self) -> list[AcceptanceRow]:
        return [
            AcceptanceRow(
                condition=name,
                requests=max(map(len, outcome.trial)),
                rate=100 * outcome.acceptance.seen.rate,
                rate_alone=100 * outcome.acceptance.alone.rate,
                drafted=round(outcome.acceptance.seen.drafted),
            )
            for name, outcomes in self.outcomes.items()
            for outcome in outcomes
            if outcome.acceptance
        ]


def _without(trial: Trial, dropped: range) -> Trial:
    """`dropped` counts requests over all waves."""
    places = iter(range(len(requests_in(trial))))
    waves = [[request for request in wave if next(places) not in dropped] for wave in trial]
    return [wave for wave in waves if wave]
