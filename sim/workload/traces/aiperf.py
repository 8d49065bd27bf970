"""AIPerf's `profile_export.jsonl`, which has a record for each request."""

from collections import Counter
from collections.abc import Iterable

from sim.io.documents import Document
from sim.io.table import Row, plain
from sim.workload.traces import cells
from sim.workload.traces.runs import Run, Sent, as_ns, first_of, scaled

MARK = "metadatarequeststartns"
_MS_PER_UNIT = {"ns": 1e-6, "us": 1e-3, "ms": 1, "s": 1e3, "sec": 1e3}


def read(rows: Iterable[Row], keeps_records: bool) -> Run:
    run = Run()
    plays: Counter[str] = Counter()
    for line, record in rows:
        session = _session(record, plays)
        if plain(first_of(record, "metadataphasekind", "metadatabenchmarkphase")) == "warmup":
            run.warm_up += 1
        elif _has_failed(record):
            run.left_out["failed or cancelled"] += 1
        else:
            request = Sent(
                number=line,
                record=record if keeps_records else {},
                input_len=first_of(record, "metricsinputsequencelengthvalue", "metricsusageprompttokensvalue"),
                output_len=first_of(record, "metricsoutputsequencelengthvalue", "metricsusagecompletiontokensvalue"),
                start_ns=as_ns(record.get(MARK), 1),
                end_ns=as_ns(record.get("metadatarequestendns"), 1),
                ttft_ms=_ms(record, "metricstimetofirsttoken") or _ms(record, "metricsttft"),
                tpot_ms=_ms(record, "metricsintertokenlatency"),
                e2e_ms=_ms(record, "metricsrequestlatency"),
                session=session,
            )
            run.requests.append(request)
    return run


def _has_failed(record: Document) -> bool:
    was_cancelled = plain(record.get("metadatawascancelled")) in ("true", "1")
    return was_cancelled or first_of(record, "error", "errorcode", "errortype", "errormessage") is not None


def _session(record: Document, plays: Counter[str]) -> str | None:
    """The correlation id names one play of a conversation. Without it, each first turn begins a new play."""
    if (correlation := first_of(record, "metadataxcorrelationid")) is not None:
        return str(correlation)
    conversation = first_of(record, "metadataconversationid", "metadatasessionnum")
    if conversation is None:
        return None
    name = str(conversation)
    if not cells.number(record.get("metadataturnindex")):
        plays[name] += 1
    return name if plays[name] <= 1 else f"{name} #{plays[name]}"


def _ms(record: Document, metric: str) -> float | None:
    factor = _MS_PER_UNIT.get(plain(record.get(f"{metric}unit") or "ms"))
    return scaled(record.get(f"{metric}value"), factor) if factor else None
