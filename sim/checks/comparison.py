"""Compares one finished request with the reference, and finds the first value that differs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sim.checks.distribution import Evidence, weigh
from sim.checks.findings import Finding
from sim.checks.reference import Activations, DenseReference, ngram_continuation
from sim.checks.rejection import Sampling, wrong_decisions
from sim.checks.sampling import reference_noise, reference_temperature
from sim.core.evidence import ForwardId, RowTrace, Transcript, tap_names
from sim.models.weights import Model, RecurrentLayer
from sim.scenario.schema import Scenario, Speculation
from sim.workload.spec import RequestSpec
from sim_kernels.arrays import Floats, Ints

_NEAR_TIE = 1e-4  # twice what float32 sums in another order can move a logit
_TAP_TOLERANCE = 3e-4
_LOCATABLE_ERROR = 0.02  # a smaller logit error can come from a kernel whose fingerprints pass
_NOT_FINITE = 1e30
_HEAD, _SAMPLING = 10_000, 10_001  # places after those of all fingerprints


@dataclass
class Verdict:
    request: int
    token_ids: list[int]
    reference_ids: list[int]  # what the reference would emit after the same text
    accepted: list[int]  # by decode round
    errors: list[tuple[int, int, float]]  # replica, step and largest base logit error
    max_draft_error: float = 0.0
    near_ties: int = 0
    diverged: bool = False
    findings: list[Finding] = field(default_factory=list)
    # By replica, step and stage: the first wrong kernel's place in `tap_names`. The head and sampling come after all.
    wrong_kernels: dict[tuple[int, int, str], int] = field(default_factory=dict)
    evidence: Evidence | None = None
    prompt: Ints | None = None  # only if a token is wrong

    def note_wrong(self, forward: ForwardId, kernel: int) -> None:
        place = forward.replica, forward.step, forward.stage
        self.wrong_kernels[place] = min(kernel, self.wrong_kernels.get(place, kernel))


class _Depth(NamedTuple):
    """The engine's traces at one depth, and the reference's row for the first row of each."""

    traces: list[RowTrace]
    firsts: list[int]
    trace: Activations


def _depths(transcript: Transcript, reference: DenseReference) -> Iterator[_Depth]:
    by_depth: dict[int, list[RowTrace]] = {}
    for row_trace in transcript.traces:
        by_depth.setdefault(row_trace.forward.depth, []).append(row_trace)
    trace = reference.base()
    yield _Depth(by_depth[0], [s.start for s in by_depth[0]], trace)
    if 1 not in by_depth:
        return
    proposing = [s for s in by_depth[1] if s.logits is not None]
    anchors = np.array([s.start + len(s.taps) - 1 for s in proposing])
    trace = reference.first_draft(trace.hidden, anchors)
    yield _Depth(by_depth[1], [s.start for s in by_depth[1]], trace)
    hidden = trace.hidden[anchors]
    proposals = np.array([s.proposal for s in proposing])
    rounds = {(s.forward.replica, s.forward.step): n for n, s in enumerate(proposing)}
    for depth in range(2, len(by_depth)):
        trace = reference.later_draft(anchors, proposals, hidden)
        going_on = [rounds[s.forward.replica, s.forward.step] for s in by_depth[depth]]  # some stop at max_model_len
        proposals[going_on], hidden = [s.proposal for s in by_depth[depth]], trace.hidden
        yield _Depth(by_depth[depth], going_on, trace)


class _Logits(NamedTuple):
    traces: list[RowTrace]  # for each row
    positions: Ints  # of the token that each row predicts
    expected: Floats
    errors: Floats


class Comparison:
    def __init__(
        self, scenario: Scenario, model: Model, spec: RequestSpec, tokens: Ints, transcript: Transcript
    ) -> None:
        """`tokens` are its prompt and all that the steps gave out for it, which may run past its `output_len`."""
        self._seed = scenario.seed
        self._model = model
        self._spec = spec
        self._transcript = transcript
        self._output = tokens[spec.input_len : spec.total_len].tolist()
        self._tolerance = scenario.numerics.logit_tolerance
        self._temperature = reference_temperature(scenario, spec)
        self._config = scenario.engine.speculation or Speculation()
        self._tokens = tokens

    def _reference(self, tapped: bool) -> DenseReference:
        spare = self._config.num_speculative_tokens
        return DenseReference(self._model, self._spec, self._tokens, spare, tapped)

    @np.errstate(all="ignore")
    def verdict(self) -> Verdict:
        transcript = self._transcript
        verified = sum(1 + entry.accepted for entry in transcript.rounds)
        if verified != (given := len(self._tokens) - self._spec.input_len):
            message = f"the worker verified {verified} tokens for it, and its steps gave out {given}"
            findings = [self._verify_finding(transcript.traces[0], "tokens", message)]
            return Verdict(transcript.request, self._output, self._output, [], [], diverged=True, findings=findings)
        reference = self._reference(tapped=False)
        base, *drafts = (self._logits(depth, reference) for depth in _depths(transcript, reference))
        errors: dict[tuple[int, int], float] = {}
        for row_trace, error in zip(base.traces, base.errors.tolist()):
            step = row_trace.forward.replica, row_trace.forward.step
            errors[step] = max(error, errors.get(step, 0))
        verdict = Verdict(
            transcript.request,
            self._output,
            self._output,
            [r.accepted for r in transcript.rounds if not r.prefill],
            [(*step, error) for step, error in errors.items()],
            max((float(depth.errors.max()) for depth in drafts), default=0.0),
        )
        verdict.diverged = bool(base.errors.max() > self._tolerance)
        self._check_tokens(verdict, base)
        if verdict.max_draft_error > self._tolerance or base.errors.max() > self._tolerance:
            self._locate(verdict, [base, *drafts])
        else:
            self._check_proposals(verdict, drafts)
            if self._config.method == "ngram":
                self._check_ngrams(verdict)
            if self._temperature and not verdict.diverged:
                if self._config.verify_strategy == "rejection":
                    self._check_rejections(verdict, base)
                noise = self._noise(base.positions)
                emitted = self._tokens[self._spec.input_len :]
                verdict.evidence = weigh(
                    transcript.rounds, emitted, base.expected, noise, self._temperature, self._config
                )
        return verdict

    def _logits(self, depth: _Depth, reference: DenseReference) -> _Logits:
        traces, rows, positions, found = [], [], [], []
        for row_trace, first in zip(depth.traces, depth.firsts):
            if row_trace.logits is not None:
                found.append(row_trace.logits)
                for row in range(len(row_trace.taps) - len(row_trace.logits), len(row_trace.taps)):
                    traces.append(row_trace)
                    rows.append(first + row)
                    positions.append(row_trace.start + row + 1 + (row_trace.forward.depth > 0))
        expected = reference.logits(depth.trace.hidden[rows])
        errors = np.nan_to_num(np.abs(np.concatenate(found) - expected).max(1), nan=_NOT_FINITE, posinf=_NOT_FINITE)
        return _Logits(traces, np.array(positions), expected, errors)

    def _noise(self, positions: Ints) -> Floats:
        return self._noise_table[positions - self._spec.input_len]

    @functools.cached_property
    def _noise_table(self) -> Floats:
        """For each position after the prompt that base or draft may have sampled."""
        positions = np.arange(self._spec.input_len, len(self._tokens) + self._config.num_speculative_tokens)
        return reference_noise(self._seed, self._spec.id, positions, self._model.vocab_size)

    def _choices(self, logits: _Logits, chosen: Ints) -> tuple[Ints, Floats, Floats]:
        """The reference's tokens, how far each `chosen` one falls short of it, and how far the runner-up does."""
        scores = logits.expected + self._temperature * self._noise(logits.positions)
        rows, own = np.arange(len(chosen)), scores.argmax(1)
        best = scores[rows, own]
        shortfall = best - scores[rows, chosen]
        scores[rows, own] = -np.inf
        return own, shortfall, best - scores.max(1)

    def _check_tokens(self, verdict: Verdict, base: _Logits) -> None:
        transcript, config = self._transcript, self._config
        emitted = self._tokens[base.positions]
        own, shortfall, margin = self._choices(base, emitted)
        # Some strategies may emit another token than the base's own sample. Their distribution is tested instead.
        free = np.zeros(len(emitted), bool)
        strategy = config.verify_strategy if self._temperature else "target_match"
        for entry in transcript.rounds:
            row = entry.position - self._spec.input_len
            if entry.drafts[: entry.accepted] != emitted[row : row + entry.accepted].tolist():
                message = f"a draft was counted as accepted, and another token emitted, after position {entry.position}"
                verdict.findings.append(self._verify_finding(base.traces[row], "acceptance", message))
            elif strategy == "rejection":
                free[row : row + min(entry.accepted + 1, len(entry.drafts))] = True
            elif strategy == "top_p":
                for at in range(row, row + entry.accepted):
                    free[at] = self._in_top_p(base.expected[at], emitted[at])
            elif entry.drafts[entry.accepted : entry.accepted + 1] == [emitted[row + entry.accepted]]:
                message = f"a draft equal to the base's own token was rejected at position {entry.position}"
                verdict.findings.append(self._verify_finding(base.traces[row], "acceptance", message))
        wrong = ~free & (shortfall > 2 * self._tolerance)
        verdict.near_ties = int((~free & ~wrong & ((own != emitted) | (margin < _NEAR_TIE))).sum())
        verdict.reference_ids = np.where(wrong, own, emitted)[: len(verdict.token_ids)].tolist()
        if wrong.any():
            verdict.prompt = self._tokens[: self._spec.input_len]
        if wrong.any() and not verdict.diverged:
            for row in np.flatnonzero(wrong).tolist():
                verdict.note_wrong(base.traces[row].forward, _SAMPLING)
            row = int(wrong.argmax())
            texts = [repr(self._model.decode([int(token[row])])) for token in (emitted, own)]
            message = f"output token {row} is {texts[0]}, and the same logits and noise give {texts[1]}"
            verdict.findings.append(self._verify_finding(base.traces[row], "tokens", message))
            verdict.diverged = True

    def _check_rejections(self, verdict: Verdict, base: _Logits) -> None:
        sampling = Sampling(self._seed, self._spec.id, self._temperature, self._tolerance)
        for entry, message in wrong_decisions(self._transcript.rounds, base.expected, sampling):
            row_trace = base.traces[entry.position - self._spec.input_len]
            verdict.findings.append(self._verify_finding(row_trace, "acceptance", message))

    def _in_top_p(self, logits: Floats, token: int) -> bool:
        weights = np.exp((logits - logits.max()) / self._temperature)
        likelier = logits > logits[token] + 2 * self._tolerance
        within_mass = weights[likelier].sum() / weights.sum() < self._config.top_p + 0.01
        return bool(within_mass and likelier.sum() < self._config.max_candidate_len)

    def _verify_finding(self, row_trace: RowTrace, check: str, message: str) -> Finding:
        index = self._transcript.request
        return Finding.in_forward(row_trace.forward, check, index, message, stage="verify", kernel="sampling")

    def _check_proposals(self, verdict: Verdict, drafts: list[_Logits]) -> None:
        for logits in drafts:
            _, shortfall, _ = self._choices(logits, np.array([s.proposal for s in logits.traces]))
            if (wrong := shortfall > 2 * self._tolerance).any():
                forward, message = (logits.traces[wrong.argmax()].forward, "the draft did not propose its own sample")
                verdict.findings.append(
                    Finding.in_forward(forward, "draft_tokens", verdict.request, message, kernel="sampling")
                )

    def _check_ngrams(self, verdict: Verdict) -> None:
        """A step's budget may cut a proposal short, so only what was verified is compared."""
        text = "".join(map(chr, self._tokens.tolist()))
        for before, entry in pairwise(self._transcript.rounds):
            expected = ngram_continuation(text[: entry.position], self._config.max_ngram_size)
            if entry.drafts != [ord(c) for c in expected[: len(entry.drafts)]]:
                message = f"the drafts at position {entry.position} are not what followed the longest matching n-gram"
                verdict.findings.append(
                    Finding.in_forward(
                        before.forward, "draft_tokens", verdict.request, message, stage="draft", kernel="ngram"
                    )
                )
                return

    def _locate(self, verdict: Verdict, logits: list[_Logits]) -> None:
        """Run the reference again with fingerprints, and report the first kernel output that differs."""
        suspects: list[Finding] = []
        for depth, found in zip(_depths(self._transcript, self._reference(tapped=True)), logits):
            base = found is logits[0]
            if found.errors.max() <= self._tolerance and (base or verdict.max_draft_error <= self._tolerance):
                continue
            check, worst = ("logits", found.errors.max()) if base else ("draft_logits", verdict.max_draft_error)
            effect = f"{'logits' if base else 'draft logits'} differ from the reference by up to {worst:.3g}"
            if worst >= _NOT_FINITE:
                effect = f"{'logits' if base else 'draft logits'} hold NaN or infinity"
            suspects += list(self._wrong_taps(depth, verdict, check, effect))[:1]
            if (over := found.errors > self._tolerance).any():
                for row in np.flatnonzero(over):
                    verdict.note_wrong(found.traces[row].forward, _HEAD)
                forward = found.traces[over.argmax()].forward
                message = f"{effect}; every layer is right, so see the choice of rows, the last norm and lm_head"
                finding = Finding.in_forward(forward, check, verdict.request, message, kernel="lm_head")
                if worst < _LOCATABLE_ERROR:
                    message = f"{effect}, which is too little for the fingerprints to show where"
                    finding = replace(finding, message=message, kernel=None)
                suspects.append(finding)
        earliest = min(suspects, key=lambda finding: finding.order)
        # Rows kept by a wrong verification differ from the reference too, through no fault of their own stage.
        if not any(f.check == "acceptance" and f.order <= earliest.order for f in verdict.findings):
            verdict.findings.append(earliest)

    def _wrong_taps(self, depth: _Depth, verdict: Verdict, check: str, effect: str) -> Iterator[Finding]:
        expected = depth.trace.taps
        assert expected is not None
        allowed = _TAP_TOLERANCE * (np.abs(expected) + np.median(np.abs(expected), (0, 2), keepdims=True)) + 1e-6
        is_draft = depth.traces[0].forward.depth > 0
        names = tap_names([False] if is_draft else [isinstance(layer, RecurrentLayer) for layer in self._model.layers])
        for row_trace, first in zip(depth.traces, depth.firsts):
            at = slice(first, first + len(row_trace.taps))
            wrong = ~(np.abs(row_trace.taps - expected[at]) <= allowed[at]).all(2)
            if row_trace.forward.depth:
                wrong[:-1, names.index((0, "attention")) :] = False  # those rows only fill the draft's cache
            if not wrong.any():
                continue
            forward, tap = row_trace.forward, int(wrong.any(0).argmax())
            verdict.note_wrong(forward, tap)
            (layer, kernel), rows = names[tap], np.flatnonzero(wrong[:, tap])
            stage, position = forward.stage, row_trace.start + rows[0]
            if tap == forward.depth == 0 and any(i.start <= position < i.end for i in self._spec.images):
                stage, kernel = "vision", "image_features"
            place = kernel if layer is None else f"{kernel} of layer {layer}"
            if kernel == "recurrent_state":
                place += ", which is the state that the row starts from"
            elif kernel == "embedding":
                place += " or its hidden state, which make the draft's input" if forward.depth else " or its token"
            yield Finding.in_forward(
                forward,
                check,
                verdict.request,
                f"{effect}; the first wrong value is in {place}, at position {position}",
                stage=stage,
                layer=layer,
                kernel=kernel,
                rows=tuple((rows + row_trace.first_row).tolist()),
                positions=tuple((rows + row_trace.start).tolist()),
            )
