"""What each of an engine's flags, YAML keys and environment variables is to us.

A file in tables/ lists names under one of four treatments, and there by the values that they take:

    modelled       sets our keys
    irrelevant     changes neither time, memory nor scheduling
    not_modelled   may change them, and is reported
    refused        makes a deployment that we cannot simulate; `missing` says what we lack

`as_simulated` gives the values at which a name needs no report. A switch needs none when off, unless it is listed.
`aliases` are other spellings, and `keys` are our names where they differ. `sections` hold keys of their own, which
are listed with a dot. `other_releases` are flags that the current release lacks. A variable that starts with one of
`prefixes` and is in no table is reported as unknown.
"""

import difflib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from sim.io import markup
from sim.scenario.schema import Engine, Speculation

Treatment = Literal["modelled", "irrelevant", "not_modelled", "refused"]
Takes = Literal["value", "switch", "list", "variable"]

# An engine's own file never makes us load code.
FILE_KEYS = [name for name in Engine.model_fields if name not in ("scheduler_cls", "policy")]
SPECULATION_KEYS = [f"speculative_config.{name}" for name in Speculation.model_fields]
# Our keys that are not accepted in every engine's file. Apart from `file`, each helps to tell the engine.
_NOT_IN_EVERY_FILE = ("file", "enforce_eager", "scheduler_recv_interval", "kv_offloading_size")
_SHORT_NAMES = {"tp": "tensor_parallel_size", "dp": "data_parallel_size", "pp": "pipeline_parallel_size"}
_SHORT_NAMES |= {"q": "quantization"}
_SHORTEST_GUESS = 10  # letters, of an abbreviation that only one modelled flag has


class Flag(NamedTuple):
    name: str  # as the engine has it, with underscores
    treatment: Treatment
    takes: Takes
    key: str  # our name for it, or else `name`
    as_simulated: list[Any]
    missing: str = ""

    def needs_no_report(self, value: Any) -> bool:
        return value in (None, "", {}, []) or value in self.as_simulated


class Spelling(NamedTuple):
    flag: Flag
    negated: bool = False


@dataclass(frozen=True)
class Table:
    flags: dict[str, Flag]  # the engine's own
    spellings: dict[str, Spelling]  # in lower case. Our own keys are among them: they may stand in any file.
    current: list[str]  # the spellings that the current release may abbreviate
    sections: list[str]
    prefixes: tuple[str, ...]

    def find(self, name: str) -> Spelling | None:
        """A key of a section that is not modelled is treated as that section is."""
        if name in self.spellings:
            return self.spellings[name]
        section = self.flags.get(name.partition(".")[0])
        if section and "." in name and section.treatment != "modelled":
            return Spelling(section._replace(name=name, key=name))
        return None

    def unabbreviated(self, start: str) -> Spelling | None:
        """Argparse takes the start of a flag for the whole, if no other flag starts so."""
        fitting = [self.spellings[name] for name in self.current if name.startswith(start)]
        if len(fitting) != 1 and len(start) >= _SHORTEST_GUESS:
            fitting = [
                spelling
                for name, spelling in self.spellings.items()
                if name.startswith(start) and spelling.flag.treatment == "modelled" and "." not in name
            ]
        return fitting[0] if len({(found.flag.key, found.negated) for found in fitting}) == 1 else None

    def near(self, name: str, cutoff: float = 0.85) -> str | None:
        nearest = difflib.get_close_matches(name.lower()[:100], self.spellings, n=1, cutoff=cutoff)
        return nearest[0] if nearest else None


@functools.cache
def table_of(engine: str) -> Table:
    document = markup.read_packaged(Path(__file__).parent / "tables" / f"{engine}.yaml")
    common = markup.read_packaged(Path(__file__).parent / "tables" / "common.yaml")
    flags = _flags(common) | _flags(document)
    own = _spellings(flags)
    own |= {alias: Spelling(flags[name]) for alias, name in document.get("aliases", {}).items()}
    spellings = _spellings({flag.name: flag for flag in _our_flags()}) | own
    for short, key in _SHORT_NAMES.items():
        spellings.setdefault(short, spellings[key])
    others = set(document.get("other_releases", []))
    current = [
        name
        for name, (flag, _) in own.items()
        if flag.takes != "variable" and flag.name not in others and "." not in name and len(name) > 3
    ]
    sections = [*document.get("sections", ["speculative_config"])]
    return Table(flags, spellings, current, sections, (*document["prefixes"], *common["prefixes"]))


def _flags(document: dict[str, Any]) -> dict[str, Flag]:
    flags = {}
    for treatment in get_args(Treatment):
        for takes, names in document.get(treatment, {}).items():
            for name in names:
                flags[name] = Flag(
                    name=name,
                    treatment=treatment,
                    takes=takes,
                    key=document.get("keys", {}).get(name, name),
                    as_simulated=document["as_simulated"].get(name, [False] if takes == "switch" else []),
                    missing=document["missing"][name] if treatment == "refused" else "",
                )
    return flags


def _our_flags() -> list[Flag]:
    flags = []
    for name in [*FILE_KEYS, *SPECULATION_KEYS]:
        field = Engine.model_fields.get(name)
        takes: Takes = "value"
        if field and field.annotation in (bool, bool | None):
            takes = "switch"
        elif name == "cudagraph_capture_sizes":
            takes = "list"
        if name not in _NOT_IN_EVERY_FILE:
            flags.append(Flag(name, "modelled", takes, name, as_simulated=[]))
    return flags


def _spellings(flags: dict[str, Flag]) -> dict[str, Spelling]:
    """A switch also has --no-NAME, and --enable-NAME pairs with --disable-NAME."""
    negated = {}
    for name, flag in flags.items():
        if flag.takes == "switch":
            negated[f"no_{name}"] = Spelling(flag, negated=True)
            for prefix, opposite in (("enable_", "disable_"), ("disable_", "enable_")):
                if name.startswith(prefix):
                    negated[opposite + name.removeprefix(prefix)] = Spelling(flag, negated=True)
    return negated | {name.lower(): Spelling(flag) for name, flag in flags.items()}
