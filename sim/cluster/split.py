"""Where a request's prefill and decode run: on one replica, or on two.

When they are apart, the decode replica reserves room first. A prefill replica then makes the first token, the
prompt's KV crosses the network, and the request starts decoding with that KV already computed.
"""

import functools
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sim.cluster.network import Network
from sim.cluster.routers import Router
from sim.core.protocols import CanTransferKv
from sim.core.records import KvReceipt, Limit, Request
from sim.engine.base import ReplicaBase


class Together:
    """Each replica does both prefill and decode. It has the same methods as `Split`."""

    def __init__(self, router: Router) -> None:
        self.held_back_ns: Counter[tuple[int, Limit]] = Counter()  # stays empty, as each batch names its own limit
        self._router = router

    def deliver(self, request: Request) -> ReplicaBase:
        replica = self._router.route(request)
        replica.submit(request)
        return replica

    def finished(self, replica: ReplicaBase, request: int) -> bool:
        self._router.finished(request)
        return True

    def abort(self, replica: ReplicaBase, request: int) -> None:
        self._router.finished(request)
        replica.abort(request)


class Handover(NamedTuple):
    """A request between two replicas."""

    source: ReplicaBase
    target: ReplicaBase
    receipt: KvReceipt  # where its KV is to be written


class Split:
    """Disaggregated prefill: prefill and decode run on separate replicas."""

    def __init__(
        self,
        prefill: Router,
        decode: Router,
        schedulers: Mapping[ReplicaBase, CanTransferKv],
        network: Network,
        transfer_bytes: Callable[[int], float],
        now_ns: Callable[[], int],
    ) -> None:
        self.held_back_ns: Counter[tuple[int, Limit]] = Counter()  # by decode replica, and what it lacked
        self._now_ns = now_ns
        self._full_since: dict[ReplicaBase, tuple[Limit, int]] = {}
        self._prefill = prefill
        self._decode = decode
        self._schedulers = schedulers
        self._network = network
        self._transfer_bytes = transfer_bytes
        self._without_room: dict[ReplicaBase, OrderedDict[int, Request]] = {}  # by decode replica, and by index
        self._prefilling: dict[int, Handover] = {}
        self._sending: dict[int, bool] = {}  # by request whose KV is in transfer: whether it was aborted
        for replica in schedulers:
            if replica.settings.role == "decode":
                self._without_room[replica] = OrderedDict()
                replica.after_scheduling.append(functools.partial(self._reserve, replica))

    def deliver(self, request: Request) -> ReplicaBase:
        """Returns the replica that will finish the request."""
        if request.output_len == 1:
            replica = self._prefill.route(request)
            replica.submit(request)
        else:
            replica = self._decode.route(request)
            self._without_room[replica][request.index] = request
            replica.notify()
        return replica

    def finished(self, replica: ReplicaBase, request: int) -> bool:
        """A replica is done with a request. False if the request goes on elsewhere."""
        router = self._prefill if replica.settings.role == "prefill" else self._decode
        router.finished(request)
        if (handover := self._prefilling.pop(request, None)) is None:
            return True
        self._sending[request] = False
        size = self._transfer_bytes(handover.receipt.tokens)
        arrived = functools.partial(self._arrived, request, handover)
        self._network.send(replica.index, handover.target.index, size, request, arrived)
        return False

    def abort(self, replica: ReplicaBase, request: int) -> None:
        """A transfer cannot be cancelled, so its blocks stay reserved until the KV has arrived."""
        self._prefill.finished(request)
        self._decode.finished(request)
        if request in self._sending:
            self._sending[request] = True
            return
        if request in self._prefilling:
            self._stop_prefill(request)
        elif replica in self._without_room:
            self._without_room[replica].pop(request, None)
        replica.abort(request)

    def _stop_prefill(self, request: int) -> None:
        self._prefilling.pop(request).source.abort(request)

    def _reserve(self, replica: ReplicaBase) -> None:
        """Reserve room on a decode replica for its queued requests, in order, and start their prefills."""
        queue = self._without_room[replica]
        if replica in self._full_since:
            limit, since_ns = self._full_since.pop(replica)
            self.held_back_ns[replica.index, limit] += self._now_ns() - since_ns
        while queue:
            request = next(iter(queue.values()))
            if (table := self._schedulers[replica].reserve(request)) is None:
                has_slots = replica.parts.scheduler.usage().slots < replica.settings.max_num_seqs
                self._full_since[replica] = Limit.KV if has_slots else Limit.SLOTS, self._now_ns()
                return
            del queue[request.index]
            source = self._prefill.route(request)
            self._prefilling[request.index] = Handover(
                source, replica, KvReceipt(request.index, request.input_len, table)
            )
            source.submit(request)

    def _arrived(self, request: int, handover: Handover) -> None:
        source, target, receipt = handover
        blocks, drafts = self._schedulers[source].hand_over(request)
        target.parts.executor.import_kv(request, source.parts.executor.export_kv(request, blocks))
        self._schedulers[target].receive(receipt)
        self._start_decoding(target, request, min(1, drafts, target.settings.num_speculative_tokens))
        if self._sending.pop(request):
            target.abort(request)
        source.notify()
        target.notify()

    def _start_decoding(self, target: ReplicaBase, request: int, drafts: int) -> None:
        self._schedulers[target].resume(request, drafts)
