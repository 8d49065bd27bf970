"""Prompts that are given as text."""

import itertools
from pathlib import Path

from sim.core import limits
from sim.core.errors import InputError, log
from sim.io import files
from sim.io.table import read_table


def read_prompts(path: Path, limit: int | None) -> list[str]:
    prompts = []
    with files.open_text(path) as stream:
        table = read_table(path, stream, lambda names: False)
        for line, row in itertools.islice(table.rows, limit or limits.REQUESTS):
            if not isinstance(prompt := row.get("prompt"), str):
                raise InputError(f'{path}, line {line}: has no prompt. Write {{"prompt": "text"}}.')
            if "\ufffd" in prompt:
                log.warning(f"{path}, line {line}: some characters could not be read. Save it as UTF-8.")
            prompts.append(prompt)
    if not prompts:
        raise InputError(f'{path}: has no prompts. Write one {{"prompt": "text"}} on each line.')
    return prompts
