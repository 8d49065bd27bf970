"""Wrong parts between replicas."""

from sim.cluster.split import Split
from sim.engine.base import ReplicaBase


class SplitThatTellsOnlyDecode(Split):
    """The decode side drops an aborted request. Its prefill goes on, and the KV is sent where it was meant to go."""

    _dropped: frozenset[int] = frozenset()

    def _stop_prefill(self, request: int) -> None:
        self._dropped |= {request}

    def _start_decoding(self, target: ReplicaBase, request: int, drafts: int) -> None:
        if request not in self._dropped:
            super()._start_decoding(target, request, drafts)
