"""From a failed run to the smallest scenario found that fails the same check."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from sim.assembly.simulation import build_workload
from sim.checks.findings import ListedFinding
from sim.core.errors import InputError
from sim.io.documents import Document
from sim.scenario import loading
from sim.scenario.schema import Scenario
from sim.studies.parallel.tasks import Task, findings_in, run_task
from sim.workload.listing import as_listed
from sim.workload.spec import image_grid

Listed = Document
"""An entry of `workload.requests`, without the keys that are at their defaults."""


def listed_workload(scenario: Scenario) -> Document:
    """The scenario's workload with every request written out, so that it needs no file."""
    workload = build_workload(scenario)
    requests = [entry.model_dump(exclude_defaults=True) for entry in as_listed(dict(enumerate(workload.specs)))]
    sizes: Document = {
        "hash_block_size": workload.specs[0].hash_block_size or None,
        "max_concurrency": workload.max_concurrency,
        "abort_share": scenario.workload.abort_share,
    }
    return {name: value for name, value in sizes.items() if value} | {"requests": requests}


def _with_text_len(request: Listed, text: int) -> Listed:
    """The request with its text cut to `text` tokens. Its images stay."""
    images = sum(image_grid(size)[0] for size in request.get("image_tokens", []))
    shorter = request | {"input_len": min(request["input_len"], images + text)}
    if "image_offsets" in request:
        shorter["image_offsets"] = [min(offset, text) for offset in request["image_offsets"]]
    return shorter


class Shrinker:
    def __init__(
        self,
        scenario: Scenario,
        finding: ListedFinding,
        seconds: float = math.inf,
        most_runs: int = sys.maxsize,
        fixed: Document | None = None,
        allowed: Callable[[Document], bool] = lambda _: True,
    ) -> None:
        """The keys of `fixed` keep their values, and only scenarios that are `allowed` are tried."""
        self._wanted = (finding["check"], finding["stage"])
        self._deadline = time.monotonic() + seconds
        self._most_runs = most_runs
        self._allowed = allowed
        self._fixed = dict(loading.leaves(fixed or {}))
        unused = {"sweep", "plan", "slo"}
        if fixed is None:  # a run's folder sets every key
            self.best = scenario.model_dump(exclude_defaults=True, exclude=unused)
        else:
            self.best = {name: value for name, value in loading.given_keys(scenario).items() if name not in unused}
        self.best["workload"] = listed_workload(scenario)
        self._moves = [move for move, *keys in _MOVES if not any(f"workload.{key}" in self._fixed for key in keys)]
        self.requests_before = len(self._requests)
        self.runs = 0
        self.finding = finding
        self._tried: set[str] = set()

    @property
    def _requests(self) -> list[Listed]:
        return list(self.best["workload"]["requests"])

    def _keep_if_failing(self, candidate: Document) -> bool:
        spent = self.runs >= self._most_runs or (self.runs and time.monotonic() > self._deadline)
        if spent or repr(candidate) in self._tried:
            return False
        self._tried.add(repr(candidate))
        try:
            if not self._allowed(candidate):
                return False
        except InputError:  # it is no longer a scenario
            return False
        self.runs += 1
        for finding in findings_in(run_task(Task(candidate, {}))):
            if (finding["check"], finding["stage"]) == self._wanted:
                self.best = candidate
                self.finding = finding
                return True
        return False

    def _try_requests(self, requests: list[Listed]) -> bool:
        workload = self.best["workload"] | {"requests": requests}
        return (
            bool(requests) and requests != self._requests and self._keep_if_failing(self.best | {"workload": workload})
        )

    def shrink(self, suspects: list[int]) -> Document:
        """`suspects` are the requests of the first failing step, which often fail alone."""
        whole = self._requests
        guesses = ([whole[n] for n in sorted(suspects)], whole[: max(suspects, default=-1) + 1])
        if not any(map(self._try_requests, guesses)) and not self._keep_if_failing(self.best):
            raise InputError("The run's scenario no longer fails that check. Make the run again, and shrink that.")
        before = None
        while before != self.best:
            before = self.best
            self._drop_requests()
            self._shorten()
            self._simplify()
            self._shrink_pool()
        return self.best

    def _drop_requests(self) -> None:
        size = len(self._requests)
        while size > 1:
            size = (size + 1) // 2
            for start in reversed(range(0, len(self._requests), size)):
                requests = self._requests
                self._try_requests(requests[:start] + requests[start + size :])

    def _shorten(self) -> None:
        count = len(self._requests)
        for chosen in [range(count), *([n] for n in range(count) if 1 < count <= 16)]:
            for move in self._moves:
                while self._try_requests([move(r) if n in chosen else r for n, r in enumerate(self._requests)]):
                    pass

    def _simplify(self) -> None:
        for path in list(_paths(self.best)):
            if any(f"{key}.".startswith(f"{'.'.join(path)}.") for key in self._fixed):
                continue
            with contextlib.suppress(KeyError):  # its section has already gone
                self._keep_if_failing(_without(self.best, path))
        # With fewer requests, what made them overlap may be missing. Tighter limits bring it back.
        for key, value in (("max_prefill_batch", 1), ("max_num_seqs", 2)):
            if 2 < len(self._requests) <= 16 and key not in self.best.get("engine", {}):
                tight = loading.given_keys(loading.build(self.best, {f"engine.{key}": value}, "scenario"))
                self._keep_if_failing(tight | {"workload": self.best["workload"] | {"requests": self._requests[:2]}})

    def _shrink_pool(self) -> None:
        """A failure that needs a full pool goes away with a request, unless the pool loses blocks too."""
        blocks = self.best.get("engine", {}).get("num_gpu_blocks_override")
        if not blocks or "engine.num_gpu_blocks_override" in self._fixed or not 2 < len(self._requests) <= 16:
            return
        for fewer in range(1, min(blocks, 5)):
            for place in range(len(self._requests)):
                requests = [request for n, request in enumerate(self._requests) if n != place]
                engine = self.best["engine"] | {"num_gpu_blocks_override": blocks - fewer}
                if "engine.max_model_len" not in self._fixed:
                    engine["max_model_len"] = max(request["input_len"] + request["output_len"] for request in requests)
                workload = self.best["workload"] | {"requests": requests}
                if self._keep_if_failing(self.best | {"engine": engine, "workload": workload}):
                    return


def _dropping(*names: str) -> Callable[[Listed], Listed]:
    return lambda request: {name: value for name, value in request.items() if name not in names}


# Ways to simplify one request. Each is listed with the workload keys that rule it out when they are fixed.
_MOVES: tuple[tuple[Callable[[Listed], Listed], *tuple[str, ...]], ...] = (
    (lambda r: r | {"output_len": max(1, r["output_len"] // 2)}, "output_len"),
    (lambda r: _with_text_len(r, max(1, r["input_len"] // 4)) if "prompt" not in r else r, "input_len"),
    (lambda r: _with_text_len(r, max(1, r["input_len"] * 3 // 4)) if "prompt" not in r else r, "input_len"),
    (_dropping("arrival_s"), "request_rate"),
    (_dropping("hash_ids", "shared_prefix_len"), "shared_prefix_len"),
    (_dropping("image_tokens", "image_ids", "image_offsets"), "images_per_request", "input_len"),
    (_dropping("id"),),
    (_dropping("priority"),),
    (_dropping("session", "think_time_s", "history"), "turns"),
    (_dropping("think_time_s"), "think_time_s"),
    (_dropping("abort_after_s"),),
    (_dropping("temperature"),),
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
