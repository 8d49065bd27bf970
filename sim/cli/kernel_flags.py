"""The flags of `check-kernel`, checked."""

import ast
import re
from argparse import Namespace
from typing import Any

from sim.core.errors import InputError, brief, suggest
from sim.kernelcheck.catalogue import Selection
from sim.kernelcheck.loading import PRESETS, checkout_for
from sim.kernelcheck.options import FEATURES, KEYWORDS, Options

_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}


def options_from(args: Namespace) -> Options:
    is_preset = args.kernel in PRESETS
    if not is_preset and re.fullmatch(r"(vllm|sglang)(:[\w-]*)?", args.kernel):
        raise InputError(f"{args.kernel}: there is no such preset. Choose from {', '.join(PRESETS)}.")
    if is_preset and (args.op, args.convention) != ("attention", "paddle"):
        raise InputError(f"{args.kernel} knows its own operation and convention. Drop --op and --convention.")
    if args.checkout and not is_preset:
        raise InputError(f"--checkout is for a preset: {', '.join(PRESETS)}. Drop it, or name one.")
    if args.op != "attention" and args.convention != "paddle":
        raise InputError(f"--convention {args.convention} is for attention alone. Drop it, or drop --op.")
    if args.tensors == "numpy" and args.device not in (None, "cpu") and not is_preset:
        raise InputError(f"--device {args.device} needs --tensors torch or --tensors paddle.")
    if args.timeout is not None and not 0 < args.timeout < 1e6:
        raise InputError(f"--timeout {args.timeout}: give a number of seconds above 0.")
    if args.jobs is not None and not 1 <= args.jobs <= 1024:
        raise InputError(f"--jobs {args.jobs}: give a number from 1 to 1024.")
    return Options(
        target=args.kernel,
        op=args.op,
        rope=args.rope,
        dtype=args.dtype or "",
        device=args.device or "",
        convention=args.convention,
        tensors=args.tensors,
        features=None if args.features is None else _features(args.features),
        arguments=dict(map(_argument, args.arg)),
        checkout=checkout_for(args.kernel, args.checkout) if is_preset else None,
    )


def selection_from(args: Namespace) -> Selection:
    return Selection(args.head_sizes, args.block_sizes, args.quick, args.case)


def _features(lists: list[str]) -> tuple[str, ...]:
    given = [name.strip().lower() for text in lists for name in text.split(",")]
    names = ["keywords" if name in KEYWORDS else name.replace("_", "-") for name in given]
    known = (*FEATURES, "all", "none")
    for name in names:
        if name not in known:
            raise InputError(f"--features {brief(name)}: there is no such feature. {suggest(name, known)}")
    return tuple(feature for feature in FEATURES if feature in names or "all" in names)


def _argument(text: str) -> tuple[str, Any]:
    """The value is a Python literal, JSON's true, false or null, or else text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise InputError(f"--arg {brief(text)}: write NAME=VALUE, as in use_td=true.")
    try:
        return name, ast.literal_eval(_JSON_WORDS.get(value.lower(), value))
    except (ValueError, SyntaxError, TypeError):
        return name, value
