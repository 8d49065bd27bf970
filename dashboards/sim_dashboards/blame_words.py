"""Where a run first went wrong, in words and rows."""

from typing import Any

from sim_dashboards.words import Summary, spans

LAYOUT_COLUMNS = ["Packed rows", "Request", "Kind", "Cached tokens", ""]


def first_wrong(blame: Summary) -> str:
    parts = [
        f"step {blame['step']}" + f" of replica {blame['replica']}" * bool(blame["replica"]),
        f"{blame['stage']} stage",
    ]
    parts += [f"{name} {blame[name]}" for name in ("layer", "kernel", "request") if blame.get(name) is not None]
    return f"First wrong: {', '.join(parts)}" + f", packed rows {spans(blame.get('rows', []))}" * bool(
        blame.get("rows")
    )


def layout_rows(blame: Summary) -> list[list[Any]]:
    rows, first = [], 0
    for piece in blame.get("layout", []):
        mark = "<- wrong" * (piece["request"] == blame["request"])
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
        reads = [f"request {r['request']} (steps {r['first_step']}-{r['last_step']})" for r in link["read"]]
        read = ", ".join(reads[:4]) + f" and {len(reads) - 4} more" * (len(reads) > 4) or "nobody"
        lines.append(
            f"{link['cache']} cache slots {spans(link['slots'])} (block "
            f"{spans(link['blocks'])}): {written}; read by {read}"
        )
    return lines


def pattern(blame: Summary) -> list[str]:
    if not (found := blame.get("pattern")) or not found["failing_steps"]:
        return []
    failing, clean = found["failing_steps"], found["clean_steps"]
    if not found["traits"]:
        return [
            f"Nothing that we look for sets the {failing} steps where errors began apart from the {clean} clean ones."
        ]
    return [
        f"All {failing} steps where errors began have: {'; '.join(found['traits'])}.",
        f"So do {found['clean_steps_alike']} of the {clean} clean steps.",
    ]
