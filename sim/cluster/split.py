"""Prefill and decode on separate replicas.

The decode replica reserves room first. A stand-in for the request then makes the first token on a prefill
replica, its KV crosses the network, and the request starts decoding with that KV already computed.
"""

from collections.abc import Callable

from sim.cluster.network import Network
from sim.cluster.routers import Router
from sim.engine.replica import Replica
from sim.engine.request import Request

CopyKv = Callable[[Replica, Request, Replica, Request], None]


class Split:
    def __init__(
        self, prefill: Router, decode: Router, network: Network, bytes_per_token: float, copy_kv: CopyKv | None
    ) -> None:
        self._prefill, self._decode, self._network = prefill, decode, network
        self._bytes_per_token, self._copy_kv = bytes_per_token, copy_kv
        self._decoders: dict[int, tuple[Replica, Request]] = {}

    def deliver(self, request: Request) -> None:
        needs_decode = request.spec.output_len > 1
        replica = (self._decode if needs_decode else self._prefill).route(request)
        request.replica = replica.index
        if not needs_decode:
            return replica.submit(request)
        request.queued_ns = int(replica.env.now)
        self._decoders[request.index] = replica, request
        replica.incoming.append(request)
        replica.notify()

    def reserved(self, request: Request) -> None:
        stand_in = Request(request.index, request.spec)
        stand_in.target, stand_in.spans = 1, request.spans
        self._prefill.route(request).submit(stand_in)

    def prefilled(self, source: Replica, stand_in: Request) -> None:
        target, request = self._decoders.pop(stand_in.index)
        size = stand_in.computed * self._bytes_per_token
        self._network.send(
            source.index, target.index, size, request.index, lambda: self._arrived(source, stand_in, target, request)
        )

    def _arrived(self, source: Replica, stand_in: Request, target: Replica, request: Request) -> None:
        if self._copy_kv:
            self._copy_kv(source, stand_in, target, request)
        for name in ("computed", "generated", "cached_tokens", "preemptions", "scheduled_ns", "first_token_ns"):
            setattr(request, name, getattr(stand_in, name))
        request.last_token_ns, request.drafts = request.first_token_ns, min(1, stand_in.drafts)
        source.scheduler.in_transit.remove(stand_in)
        source.scheduler.pool.release(stand_in)
        target.scheduler.in_transit.remove(request)
        target.scheduler.running.append(request)
        source.notify()
        target.notify()
