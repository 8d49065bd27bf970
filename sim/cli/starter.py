"""`init`: a scenario to start from, written from the schema."""

import json
import math
import sys
from argparse import Namespace
from collections.abc import Iterator

from pydantic import BaseModel

from sim.io import markup
from sim.scenario.loading import inner_model
from sim.scenario.schema import Scenario

_STARTER = {
    "mode": "numeric",
    "model": "Llama-3.1-8B",
    "hardware": "h100",
    "engine.max_num_seqs": 16,
    "workload.num_prompts": 32,
    "workload.request_rate": 20,
    "workload.input_len": [128, 512],
    "workload.output_len": 64,
}


def init(args: Namespace) -> int:
    text = "# A mixstep scenario. Run it with: mixstep FILE\n# Keys that are commented out show their defaults.\n"
    text += "\n".join(_commented(Scenario)) + "\n"
    if args.schema:
        schema = Scenario.model_json_schema()
        del schema["$defs"]["Workload"]["properties"]["request_rate"]["default"]  # JSON has no infinity
        text = markup.to_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})
    elif args.json:
        text = markup.to_json({name: value for name, value in markup.parse(text, "init").items() if value})
    sys.stdout.write(text)
    return 0


def _commented(model: type[BaseModel], prefix: str = "", is_commented_out: bool = False) -> Iterator[str]:
    """A line per key. Only the keys in `_STARTER` are active. A section that is null by default is commented out."""
    indent = "  " * prefix.count(".")
    for name, field in model.model_fields.items():
        key = prefix + name
        inner = inner_model(field.annotation)
        if inner and name != "requests":
            is_optional = field.default is None
            yield f"{indent}# {name}:" if is_optional else f"\n{name}:"
            yield from _commented(inner, f"{key}.", is_optional)
            continue
        if key in _STARTER:
            lead = indent
        elif is_commented_out:
            lead = f"{indent[2:]}#   "
        else:
            lead = f"{indent}# "
        line = f"{lead}{name}: {_yaml(_STARTER.get(key, field.default))}"
        yield f"{line:<40} # {(field.description or '').replace('`', '')}"


def _yaml(value: object) -> str:
    if value == math.inf:
        return ".inf"
    return value if isinstance(value, str) else json.dumps(value)
