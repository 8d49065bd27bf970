"""A request as its client sees it: what it has received, and when."""

from sim.workload.spec import RequestSpec

NOT_YET = -1
_NOTHING = range(0)


class RequestProgress:
    """The front end and the observers fill this in. No scheduler sees it."""

    __slots__ = (
        "aborted",
        "cached_tokens",
        "finished",
        "first_token_ns",
        "generated",
        "index",
        "last_token_ns",
        "left_ns",
        "load_ns",
        "loaded",
        "loaded_at_ns",
        "preemptions",
        "prefilled",
        "queued_ns",
        "reason",
        "replica",
        "running_on",
        "scheduled_ns",
        "sent_ns",
        "spec",
    )

    def __init__(self, index: int, spec: RequestSpec) -> None:
        self.index = index
        self.spec = spec
        self.replica = NOT_YET  # the one that is to finish it
        self.running_on = NOT_YET  # the replica where it holds a slot now
        self.generated = 0
        self.cached_tokens = 0  # hit at its first admission
        self.preemptions = 0
        self.prefilled = 0  # where its latest prefill chunk ended, or 0 if that was the last one
        self.loaded = _NOTHING  # the positions that came from host memory before its first admission
        self.load_ns = 0  # that it waited for them
        self.loaded_at_ns = 0
        self.finished = False  # a scheduler said so. The tokens of a later step then do not count.
        self.aborted = False  # its client left
        self.left_ns = 0
        self.reason = ""  # why it was rejected or aborted
        self.sent_ns = spec.arrival_ns
        self.queued_ns = 0
        self.scheduled_ns = NOT_YET  # of its first admission
        self.first_token_ns = 0
        self.last_token_ns = 0

    @property
    def completed(self) -> bool:
        return self.finished and not self.reason

    def follow_failed(self, earlier: "RequestProgress") -> None:
        """It is never sent, since an earlier turn did not complete."""
        self.aborted = earlier.aborted
        self.reason = f"an earlier turn of its session was {'aborted' if earlier.aborted else 'rejected'}"
        self.sent_ns = self.left_ns = max(self.sent_ns, earlier.sent_ns, earlier.left_ns)

    @property
    def ended(self) -> bool:
        return self.finished or bool(self.reason)

    @property
    def cpu_cached_tokens(self) -> int:
        """Of `cached_tokens`."""
        return max(0, min(self.cached_tokens, self.loaded.stop) - self.loaded.start)
