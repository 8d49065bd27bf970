"""`probe`."""

import json
import math
import os
import sys
from argparse import Namespace

from sim.cli.output import say, say_verdict, show, table
from sim.cli.shared_flags import out_folder
from sim.core.errors import InputError
from sim.io import markup
from sim.live.probe.report import Report
from sim.live.probe.run import Options, Probe
from sim.live.probe.server import Budget
from sim.results import folder
from sim_dashboards import probe_words

_MAX_CONCURRENCY = 1024
_SHORTEST_KEY = 8  # a shorter one could be a part of any text


def probe(args: Namespace) -> int:
    for flag in ("max_concurrency", "max_requests", "max_tokens", "seconds", "timeout"):
        if not 0 < getattr(args, flag) < math.inf:
            raise InputError(f"--{flag.replace('_', '-')}: give a number above 0.")
    if args.max_concurrency > _MAX_CONCURRENCY:
        raise InputError(f"--max-concurrency: is over the limit of {_MAX_CONCURRENCY:,}. Lower it.")
    path = out_folder(args, "probe")
    key = args.api_key or os.environ.get("OPENAI_API_KEY")
    options = Options(args.url, key, args.model, args.seed, args.timeout, args.max_model_len, args.only, args.dry_run)
    budget = Budget(args.max_requests, args.max_tokens, args.seconds, args.max_concurrency)
    report = Probe(options, budget, lambda line: print(line, file=sys.stderr, flush=True)).run()
    if report is None:
        return 0
    if key and len(key) >= _SHORTEST_KEY:  # a server may echo the key in any reply
        report = json.loads(json.dumps(report).replace(json.dumps(key)[1:-1], "[the API key]"))
        assert report
    texts = {"measurements.json": markup.to_json(report["latency"])} if report["latency"] else {}
    folder.save_report(path, args.force, report, texts, not args.no_dashboard)
    show(args, report, _report, path)
    if report["error"]:
        print(f"error: {report['error']}", file=sys.stderr)
    if report["findings"]:
        return 1
    return 2 if report["error"] else 0


def _report(report: Report) -> None:
    say_verdict(*probe_words.verdict(report))
    for finding in report["findings"]:
        heading, *lines = probe_words.finding(finding)
        say(heading, "bold")
        for line in lines:
            say(f"  {line}")
    for columns, rows in (probe_words.covered(report), probe_words.latency(report)):
        if rows:
            table(columns, rows)
    for line in probe_words.facts(report):
        say(line)
    for line in probe_words.caveats(report):
        say(line, "yellow")
