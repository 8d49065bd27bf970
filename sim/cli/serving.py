"""`serve`."""

import functools
import importlib.util
import os
import sys
from argparse import Namespace

from sim.cli.output import show
from sim.cli.run_report import print_report
from sim.cli.shared_flags import out_folder, scenario_from
from sim.core.errors import InputError, log

_PACKAGES = ("starlette", "uvicorn")


def serve(args: Namespace) -> int:
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise InputError("serve needs the `serve` extra. Run: pip install 'mixstep[serve]'")
    from sim.live.serve import server

    if args.max_requests < 1:
        raise InputError(f"--max-requests {args.max_requests}: give 1 or more.")
    scenario = scenario_from(args)
    path = out_folder(args, "serve")
    options = server.Options(
        host=args.host,
        port=args.port,
        api_key=args.api_key or os.environ.get("MIXSTEP_API_KEY"),
        max_requests=args.max_requests,
        model_name=args.served_model_name,
        tokenizer=args.tokenizer,
        metrics=args.metrics,
    )

    def ready(model: str, url: str) -> None:
        line = f"Serving {model} in {scenario.mode} mode at {url}. Stop it with Ctrl-C to save the run."
        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)

    if (result := server.serve(scenario, options, ready)) is None:
        log.info("No request came, so there is no run to save.")
        return 0
    result.save(path, force=args.force, dashboard=not args.no_dashboard)
    show(args, result.summary, functools.partial(print_report, result, path), path)
    return 0 if result.passed else 1
