"""The tokens that clients have received."""

from collections.abc import Callable, Sequence

from sim.core.records import Step
from sim.workload.spec import RequestSpec


class Answers:
    """Both the worker and the reference take a later turn's history from here."""

    def __init__(self, spec_of: Callable[[int], RequestSpec]) -> None:
        self._spec_of = spec_of
        self._tokens: dict[int, list[int]] = {}

    def on_step(self, step: Step) -> None:
        for request, tokens in step.output.tokens.items():
            self._tokens.setdefault(request, []).extend(tokens)

    def of(self, request: int) -> Sequence[int]:
        return self._tokens[request]

    def take(self, request: int) -> list[int]:
        """All that its steps gave out, which may run past its `output_len`. Only a turn's are kept after this."""
        if self._spec_of(request).turn:
            return self._tokens.get(request, [])
        return self._tokens.pop(request, [])
