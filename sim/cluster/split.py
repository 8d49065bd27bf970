"""Where a request's prefill and decode run: on one replica, or on two.

When they are apart, the decode replica reserves room first. A prefill replica then makes the first token, the
prompt's KV crosses the network, and the request starts decoding with that KV already computed.
"""

import functools
from collections import deque
from collections.abc import Callable, Mapping

from sim.cluster.network import Network
from sim.cluster.routers import Router
from sim.core.protocols import CanTransferKv
from sim.core.records import Request
from sim.engine.base import ReplicaBase


class Together:
    def __init__(self, router: Router) -> None:
        self._router = router

    def deliver(self, request: Request) -> ReplicaBase:
        replica = self._router.route(request)
        replica.submit(request)
        return replica

    def finished(self, replica: ReplicaBase, request: int) -> bool:
        self._router.finished(replica)
        return True


class Split:
    def __init__(
        self,
        prefill: Router,
        decode: Router,
        schedulers: Mapping[ReplicaBase, CanTransferKv],
        network: Network,
        transfer_bytes: Callable[[int], float],
    ) -> None:
        self._prefill = prefill
        self._decode = decode
        self._schedulers = schedulers
        self._network = network
        self._transfer_bytes = transfer_bytes
        self._without_room: dict[ReplicaBase, deque[Request]] = {}  # by decode replica
        self._reserved: dict[int, tuple[ReplicaBase, Request]] = {}
        for replica in schedulers:
            if replica.settings.role == "decode":
                self._without_room[replica] = deque()
                replica.after_scheduling = functools.partial(self._reserve, replica)

    def deliver(self, request: Request) -> ReplicaBase:
        """Returns the replica that will finish the request."""
        if request.output_len == 1:
            replica = self._prefill.route(request)
            replica.submit(request)
        else:
            replica = self._decode.route(request)
            self._without_room[replica].append(request)
            replica.notify()
        return replica

    def finished(self, replica: ReplicaBase, request: int) -> bool:
        """A replica is done with a request. False if the request goes on elsewhere."""
        (self._prefill if replica.settings.role == "prefill" else self._decode).finished(replica)
        if request not in self._reserved:
            return True
        target, prefilled = self._reserved.pop(request)
        arrived = functools.partial(self._arrived, request, replica, target)
        self._network.send(replica.index, target.index, self._transfer_bytes(prefilled.input_len), request, arrived)
        return False

    def _reserve(self, replica: ReplicaBase) -> None:
        queue = self._without_room[replica]
        while queue and self._schedulers[replica].reserve(queue[0]):
            request = queue.popleft()
            self._reserved[request.index] = replica, request
            self._prefill.route(request).submit(request)

    def _arrived(self, request: int, source: ReplicaBase, target: ReplicaBase) -> None:
        blocks, drafts = self._schedulers[source].hand_over(request)
        target.parts.executor.import_kv(request, source.parts.executor.export_kv(request, blocks))
        self._schedulers[target].receive(request, min(1, drafts, target.settings.num_speculative_tokens))
        source.notify()
        target.notify()
