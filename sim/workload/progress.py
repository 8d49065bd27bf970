"""A request as its client sees it: what it has received, and when."""

from sim.workload.spec import RequestSpec

NOT_YET = -1


class RequestProgress:
    """The front end and the observers fill this in. No scheduler sees it."""

    __slots__ = (
        "cached_tokens",
        "finished",
        "first_token_ns",
        "generated",
        "index",
        "last_token_ns",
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
        self.finished = False
        self.reason = ""  # why it was rejected
        self.sent_ns = spec.arrival_ns
        self.queued_ns = 0
        self.scheduled_ns = NOT_YET  # of its first admission
        self.first_token_ns = 0
        self.last_token_ns = 0

    @property
    def completed(self) -> bool:
        return self.finished and not self.reason
