"""From a failed run to the smallest scenario found that fails the same check."""

import contextlib
import time
from collections.abc import Callable, Iterator

from sim.assembly.simulation import build_workload
from sim.checks.findings import ListedFinding
from sim.core.errors import InputError
from sim.io.documents import Document
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import Task, findings_in, run_task
from sim.workload.build import as_listed
from sim.workload.spec import image_grid

Listed = Document
"""An entry of `workload.requests`, without the keys that are at their defaults."""


def listed_workload(scenario: Scenario) -> Document:
    """The scenario's workload with every request written out, so that it needs no file."""
    workload = build_workload(scenario)
    requests = [as_listed(spec).model_dump(exclude_defaults=True) for spec in workload.specs]
    sizes = {"hash_block_size": workload.specs[0].hash_block_size or None, "max_concurrency": workload.max_concurrency}
    return {name: value for name, value in sizes.items() if value} | {"requests": requests}


def with_text_len(request: Listed, text: int) -> Listed:
    """The request with its text cut to `text` tokens. Its images stay."""
    images = sum(image_grid(size)[0] for size in request.get("image_tokens", []))
    shorter = request | {"input_len": min(request["input_len"], images + text)}
    if "image_offsets" in request:
        shorter["image_offsets"] = [min(offset, text) for offset in request["image_offsets"]]
    return shorter


class Shrinker:
    def __init__(self, scenario: Scenario, finding: ListedFinding, seconds: float) -> None:
        self._wanted = (finding["check"], finding["stage"])
        self._deadline = time.monotonic() + seconds
        self.best = scenario.model_dump(exclude_defaults=True, exclude={"sweep", "plan", "slo"})
        self.best["workload"] = listed_workload(scenario)
        self.requests_before = len(self._requests)
        self.runs = 0
        self.finding = finding
        self._tried: set[str] = set()

    @property
    def _requests(self) -> list[Listed]:
        return list(self.best["workload"]["requests"])

    def _keep_if_failing(self, candidate: Document) -> bool:
        if repr(candidate) in self._tried or (self.runs and time.monotonic() > self._deadline):
            return False
        self._tried.add(repr(candidate))
        self.runs += 1
        for finding in findings_in(run_task(Task(candidate, {}))):
            if (finding["check"], finding["stage"]) == self._wanted:
                self.best = candidate
                self.finding = finding
                return True
        return False

    def _try(self, requests: list[Listed]) -> bool:
        workload = self.best["workload"] | {"requests": requests}
        return (
            bool(requests) and requests != self._requests and self._keep_if_failing(self.best | {"workload": workload})
        )

    def shrink(self, suspects: list[int]) -> Document:
        """`suspects` are the requests of the first failing step, which often fail alone."""
        whole = self._requests
        guesses = ([whole[n] for n in sorted(suspects)], whole[: max(suspects, default=-1) + 1])
        if not any(map(self._try, guesses)) and not self._keep_if_failing(self.best):
            raise InputError("The run's scenario no longer fails that check. Make the run again, and shrink that.")
        before = None
        while before != self.best:
            before = self.best
            self._drop_requests()
            self._shorten()
            self._simplify()
        return self.best

    def _drop_requests(self) -> None:
        size = len(self._requests)
        while size > 1:
            size = (size + 1) // 2
            for start in reversed(range(0, len(self._requests), size)):
                requests = self._requests
                self._try(requests[:start] + requests[start + size :])

    def _shorten(self) -> None:
        count = len(self._requests)
        for chosen in [range(count), *([n] for n in range(count) if 1 < count <= 16)]:
            for move in _MOVES:
                while self._try([move(r) if n in chosen else r for n, r in enumerate(self._requests)]):
                    pass

    def _simplify(self) -> None:
        for path in list(_paths(self.best)):
            with contextlib.suppress(KeyError):  # its section has already gone
                self._keep_if_failing(_without(self.best, path))
        # With fewer requests, what made them overlap may be missing. Tighter limits bring it back.
        for key, value in (("max_prefill_batch", 1), ("max_num_seqs", 2)):
            if len(self._requests) > 2 and key not in self.best.get("engine", {}) and len(self._requests) <= 16:
                tight = loading.given_keys(loading.build(self.best, {f"engine.{key}": value}, "scenario"))
                self._keep_if_failing(tight | {"workload": self.best["workload"] | {"requests": self._requests[:2]}})


def _dropping(*names: str) -> Callable[[Listed], Listed]:
    return lambda request: {name: value for name, value in request.items() if name not in names}


_MOVES: tuple[Callable[[Listed], Listed], ...] = (
    lambda r: r | {"output_len": max(1, r["output_len"] // 2)},
    lambda r: with_text_len(r, max(1, r["input_len"] // 4)) if "prompt" not in r else r,
    lambda r: with_text_len(r, max(1, r["input_len"] * 3 // 4)) if "prompt" not in r else r,
    _dropping("arrival_s"),
    _dropping("hash_ids", "shared_prefix_len"),
    _dropping("image_tokens", "image_ids", "image_offsets"),
    _dropping("id"),
    _dropping("priority"),
)


def _paths(section: Document, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, value in section.items():
        if name not in ("workload", "requests"):
            yield *prefix, name
        if isinstance(value, dict):
            yield from _paths(value, (*prefix, name))


def _without(section: Document, path: tuple[str, ...]) -> Document:
    name, *rest = path
    if rest:
        return section | {name: _without(section[name], tuple(rest))}
    return {key: value for key, value in section.items() if key != name}
