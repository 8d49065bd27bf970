"""The deployment as the scenario gives it, and how a choice differs from it."""

import functools

from sim.io.documents import Document, Overrides, dig
from sim.studies.planning.choices import Choice
from sim.studies.planning.summary import Change
from sim.studies.search.points import plain


class Today:
    def __init__(self, choice: Choice) -> None:
        self.choice = choice
        self._given = choice.setting.as_read.model_dump()

    def is_same(self, choice: Choice) -> bool:
        same_counts = (choice.replicas, choice.prefill_replicas) == (self.choice.replicas, self.choice.prefill_replicas)
        return same_counts and not self.count_changes(choice)

    def count_changes(self, choice: Choice) -> int:
        """Those to a replica's own settings. Adding or removing replicas is easier, and does not count."""
        return len(self._changes(choice.setting.overrides)) + (choice.setting.is_split != self.choice.setting.is_split)

    def changes(self, choice: Choice) -> list[Change]:
        return self._changes(choice.overrides)

    def _changes(self, overrides: Overrides) -> list[Change]:
        changes = []
        for key, new in plain(overrides).items():
            given, filled = (plain({key: dig(keys, *key.split("."))})[key] for keys in (self._given, self._filled))
            today = filled if given is None else given
            if new not in (given, today):
                changes.append(Change(key=key, today=today, proposed=new))
        return changes

    @functools.cached_property
    def _filled(self) -> Document:
        """With the defaults, if today's deployment can start."""
        setup = self.choice.setting.started.setup
        return setup.scenario.model_dump() if setup else self._given
