"""`record.json`: the steps and the checks' evidence, for the dashboard and `explain`."""

from collections.abc import Sequence
from typing import Any

from sim.assembly.simulation import Simulation
from sim.executors.evidence import Forward
from sim.results.summary import FORMAT_VERSION


def build_record(run: Simulation) -> dict[str, Any]:
    by_batch: dict[int, list[int]] = {}
    for replica in run.replicas:
        for size, counts in replica.log.by_batch.items():
            by_batch[size] = [a + b for a, b in zip(counts, by_batch.get(size, (0, 0)))]
    steps, tables = _steps(run)
    return {
        "format_version": FORMAT_VERSION,
        "series": [replica.log.series() for replica in run.replicas],
        "series_thinned": any(replica.log.thinned for replica in run.replicas),
        "acceptance_by_batch": [[size, *counts] for size, counts in sorted(by_batch.items())],
        "steps": steps,
        "block_tables": tables,
        **_checks(run),
    }


def _steps(run: Simulation) -> tuple[list[dict[str, Any]], list[Sequence[int]]]:
    forwards: dict[tuple[int, int], list[Forward]] = {}
    for forward in run.numeric.checker.forwards if run.numeric else []:
        forwards.setdefault((forward.replica, forward.step), []).append(forward)
    tables: dict[int, tuple[int, Sequence[int]]] = {}  # a table lasts many steps, so each is stored once
    steps = []
    for replica in run.replicas:
        for batch, start_ns, end_ns, count in replica.log.sample:
            step: dict[str, Any] = {
                "replica": replica.index,
                "step": batch.step,
                "count": count,
                "start_ns": start_ns,
                "end_ns": end_ns,
                "limit": batch.limit.name.lower(),
                "preempted": [request.index for request in batch.preempted],
                "other_decoders": batch.cohort,
                "pieces": [
                    [chunk.request.index, int(n < len(batch.prefills)), chunk.start, chunk.rows, None]
                    for n, chunk in enumerate(batch.prefills + batch.decodes)
                ],
            }
            if passes := forwards.get((replica.index, batch.step)):
                step["pieces"] = [
                    [
                        p.request,
                        int(p.prefill),
                        p.start,
                        p.rows,
                        tables.setdefault(id(p.table), (len(tables), p.table))[0],
                    ]
                    for p in passes[0].pieces
                ]
                step["caches"] = {forward.stage: forward.cache_blocks for forward in passes}
                for forward in passes:
                    if outside := {block for _, block in forward.stray_reads}:
                        earlier = step.setdefault("out_of_range", {}).get(forward.stage, ())
                        step["out_of_range"][forward.stage] = sorted(outside.union(earlier))
            steps.append(step)
    return steps, [table for _, table in tables.values()]


def _checks(run: Simulation) -> dict[str, Any]:
    if run.numeric is None:
        return {"checks": [], "blame": None}
    from sim.checks.blame import blame

    checker, decode, checks = run.numeric.checker, run.numeric.model.decode, []
    for verdict in checker.verdicts.values():
        check: dict[str, Any] = {
            "request": verdict.request,
            "diverged": verdict.diverged,
            "errors": [[replica, step, float(f"{error:.3g}")] for replica, step, error in verdict.errors],
        }
        pairs = enumerate(zip(verdict.token_ids, verdict.reference_ids))
        if (first := next((n for n, (own, right) in pairs if own != right), None)) is not None:
            check["first_wrong_token"] = first
            for name, tokens in (("text", verdict.token_ids), ("reference", verdict.reference_ids[: first + 1])):
                check[name] = [
                    decode(part) for part in (tokens[:first], tokens[first : first + 1], tokens[first + 1 :])
                ]
        checks.append(check)
    policy = run.replicas[0].scheduler.policy
    return {
        "checks": checks,
        "blame": blame(checker, run.requests, policy.block_size, policy.k) if checker.findings else None,
    }
