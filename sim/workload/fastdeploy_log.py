"""FastDeploy's log, which has a line for each request that finishes."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from sim.core.errors import InputError, brief, log
from sim.io import files
from sim.io.bad_rows import BadRows
from sim.io.values import BadValue

_HEAD_CHARS = 2**16
_OWN_LINE = re.compile(r"\d\d:\d\d:\d\d,\d{3}\s+\d+\s+\S+\.py\[line:\d+\]|\bInputToken=\d")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(?:[,.](\d+))?")
_FIELD = re.compile(r"\b(InputToken|OutputToken|TTFT|TTFT_S|E2E|IsPrefill)=\s*([^,\s\\\x1b\"]*)")
_CACHED = re.compile(r"CachedToken\W+(\d{1,9})")
_NUMBER = re.compile(r"\d{1,9}(\.\d+)?")


class LoggedRequest(NamedTuple):
    line: int
    arrival_s: float  # since 1970
    input_len: int
    cached_tokens: int
    output_len: int
    queue_s: float  # 0 in releases that do not log `TTFT_S`
    ttft_s: float  # from the start of its prefill, as is the next
    e2e_s: float


def is_fastdeploy_log(path: Path) -> bool:
    with files.open_text(path) as stream:
        head = stream.read(_HEAD_CHARS)
    is_other_json = head.lstrip().startswith(("{", "[")) and not re.search(r"\bInputToken=\d", head)
    return not is_other_json and bool(_OWN_LINE.search(head))


def logged_requests(path: Path, bad_rows: BadRows) -> Iterator[LoggedRequest]:
    """In the order in which they finished."""
    found = False
    with files.open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            if "InputToken=" not in line:
                continue
            if not line.endswith("\n") and "IsPrefill=" not in line:
                log.info(f"{path}, line {number}: is cut short, so that request is left out.")
                continue
            try:
                request = _request(path, number, line)
            except BadValue as error:
                bad_rows.add(number, str(error))
                continue
            found = True
            yield request
    bad_rows.report(any_good=found)
    if not found:
        raise InputError(
            f"{path}: has no finished request (a line with InputToken=). Give the fastdeploy.log of a server that "
            "has answered some."
        )


def _request(path: Path, number: int, line: str) -> LoggedRequest:
    fields = dict(_FIELD.findall(line))
    if fields.get("IsPrefill") == "True":
        raise InputError(
            f"{path}, line {number}: is a prefill instance's, which sees no outputs. Give a mixed instance's log."
        )

    def value(name: str) -> float:
        if not _NUMBER.fullmatch(fields.get(name, "")):
            found = brief(fields[name]) if name in fields else "missing"
            raise BadValue(f"{name} is {found}. Give the line as FastDeploy wrote it, or remove it")
        return float(fields[name])

    ttft_s = value("TTFT")
    e2e_s = value("E2E")
    queue_s = max(0.0, value("TTFT_S") - ttft_s) if "TTFT_S" in fields else 0.0
    cached = _CACHED.search(line)
    return LoggedRequest(
        line=number,
        arrival_s=_logged_at(line) - e2e_s - queue_s,
        input_len=int(value("InputToken")),
        cached_tokens=int(cached[1]) if cached else 0,
        output_len=int(value("OutputToken")),
        queue_s=queue_s,
        ttft_s=ttft_s,
        e2e_s=e2e_s,
    )


def _logged_at(line: str) -> float:
    """A container's runtime may put its own time first, so the last one before the message counts."""
    try:
        day, time, fraction = _TIME.findall(line.partition("Request=")[0])[-1]
        moment = datetime.fromisoformat(f"{day}T{time}").replace(tzinfo=UTC)
    except (IndexError, ValueError):
        raise BadValue("has no time such as 2026-05-01 09:00:01,250. Keep each line's start") from None
    return moment.timestamp() + float(f"0.{fraction or 0}")
