"""Where a run first went wrong, in words and rows."""

from typing import Any

from sim_dashboards.words import Summary, first_few, spans

LAYOUT_COLUMNS = ["Packed rows", "Request", "Kind", "Cached tokens", ""]


def first_wrong(blame: Summary) -> str:
    if blame["check"] == "distribution":
        return "Wrong over the whole run: verify stage, kernel sampling"
    parts = [f"step {blame['step']}" + (f" of replica {blame['replica']}" if blame["replica"] else "")]
    parts.append(f"{blame['stage']} stage")
    for name in ("draft_forward", "layer", "kernel", "request"):
        if blame.get(name) is not None:
            parts.append(f"{name.removeprefix('draft_')} {blame[name]}")
    if blame.get("rows"):
        parts.append(f"packed rows {spans(blame['rows'])}")
    return f"First wrong: {', '.join(parts)}"


def layout_rows(blame: Summary) -> list[list[Any]]:
    rows, first = [], 0
    for piece in blame.get("layout", []):
        mark = "<- wrong" if piece["request"] == blame["request"] else ""
        kind = "prefill" if piece["prefill"] else "decode"
        rows.append([spans(range(first, first + piece["rows"])), piece["request"], kind, piece["start"], mark])
        first += piece["rows"]
    return rows


def chain(blame: Summary) -> list[str]:
    lines = []
    for link in blame.get("chain", []):
        written = "never written"
        if source := link["written"]:
            owner = "a padding row" if source["request"] is None else f"request {source['request']}"
            written = f"written at step {source['step']} for {owner}"
        if since := link.get("since"):
            written += f"; then {', '.join(since)}"
        reads = [f"request {r['request']} (steps {r['first_step']}-{r['last_step']})" for r in link["read"]]
        read = first_few(reads, 4) or "nobody"
        lines.append(
            f"{link['cache']} cache slots {spans(link['slots'])} (block "
            f"{spans(link['blocks'])}): {written}; read by {read}"
        )
    return lines


def pattern(blame: Summary) -> list[str]:
    if not (found := blame.get("pattern")) or not found["failing_steps"] or blame["check"] == "distribution":
        return []
    failing, clean = found["failing_steps"], found["clean_steps"]
    if not clean:
        return ["No step was clean, so there is nothing to compare the failing ones with."]
    if not found["traits"]:
        return [
            f"Nothing that we look for sets the steps where errors began ({failing}) apart from clean ones ({clean})."
        ]
    steps = f"All {failing} steps where errors began have" if failing > 1 else "The one step where errors began has"
    lines = [
        f"{steps}: {'; '.join(found['traits'])}.",
        f"Clean steps that have the same: {found['clean_steps_alike']} of {clean}.",
    ]
    if rivals := found.get("rival_traits"):
        lines.append(f"These fit just as well, so this run cannot rule them out: {'; '.join(rivals)}.")
    return lines
