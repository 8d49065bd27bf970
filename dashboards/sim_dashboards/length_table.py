"""Latency by the length of the prompt: do only the long ones miss, or do they slow the short ones too?"""

import numpy as np

from sim_dashboards import page
from sim_dashboards.folder import Folder
from sim_dashboards.page import Block
from sim_dashboards.request_columns import Column

_BOUNDS = [256 * 2**power for power in range(40)]
_FEWEST_REQUESTS = 20
_HEADER = ["Prompt (tokens)", "Requests", "Median TTFT (ms)", "p99 TTFT (ms)", "p99 TPOT (ms)", "Not served"]


def block(run: Folder) -> Block | None:
    if (requests := run.requests) is None:
        return None
    lengths = requests.columns["input_len"]
    groups = np.searchsorted(_BOUNDS, lengths)
    if len(lengths) < _FEWEST_REQUESTS or groups.min() == groups.max():
        return None
    completed = requests.where("status", "completed")
    missed = requests.where("meets_slo", "False")
    rows = []
    for group in np.unique(groups):
        own = groups == group
        ttft_ms, tpot_ms = (requests.columns[name][own & completed] for name in ("ttft_ms", "tpot_ms"))
        row: list[object] = [f"{lengths[own].min():,.0f} to {lengths[own].max():,.0f}", int(own.sum())]
        row += [_percentile(ttft_ms, 50), _percentile(ttft_ms, 99), _percentile(tpot_ms, 99)]
        row.append(int((own & ~completed).sum()))
        if run.bounds:
            row += [int(missed[own].sum()), float(100 * missed[own].mean())]
        rows.append(row)
    return page.table("By prompt length", _HEADER + (["Miss the SLO", "Miss (%)"] if run.bounds else []), rows)


def _percentile(values: Column, rank: int) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.percentile(known, rank)) if len(known) else None
