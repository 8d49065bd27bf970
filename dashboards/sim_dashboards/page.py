"""The parts that every page is made of."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from jinja2 import Environment, FileSystemLoader

from sim_dashboards import run_words, words

TIME = "Time (s)"
"""Charts with this axis zoom together."""
_SCRIPTS = (
    "dom",
    "commands",
    "tables",
    "steps",
    "blocks",
    "inspector",
    "life",
    "requests",
    "filters",
    "zoom",
    "charts",
)

Block = dict[str, Any]
"""A `kind`, and what the template needs for that kind."""
Plotly = dict[str, Any]
"""Options in plotly's own terms: a figure, or any part of one."""
Figure = Plotly
Page = tuple[str, list[Block | None]]
"""A title, and blocks. None stands for a block with no data, which is left out."""


class Tile(TypedDict):
    key: str
    label: str
    value: float
    bad: NotRequired[bool]
    note: NotRequired[str]


class TextRow(TypedDict):
    request: int | str
    cells: list[list[str]]  # for each column, a text as [before, marked, after]
    bad: bool
    step: NotRequired[int]  # links to the inspector
    replica: NotRequired[int]


def banner(state: str, text: str, *lines: str) -> Block:
    return {"kind": "banner", "state": state, "text": text, "lines": lines}


def tiles(items: Sequence[Tile]) -> Block:
    return {"kind": "tiles", "tiles": items}


def lines(title: str, items: Sequence[str]) -> Block | None:
    return {"kind": "lines", "title": title, "lines": items} if items else None


def commands(title: str, items: Sequence[tuple[str, str]], note: str = "") -> Block | None:
    """Each is what it is for, and the text to copy."""
    return {"kind": "commands", "title": title, "commands": items, "note": note} if items else None


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], note: str = "") -> Block | None:
    return {"kind": "table", "title": title, "header": header, "rows": rows, "note": note} if rows else None


def chart(name: str, title: str, figure: Figure | None, note: str = "", half: bool = False) -> Block | None:
    return choice(name, title, {"": figure} if figure else {}, note, half)


def choice(name: str, title: str, figures: dict[str, Figure], note: str = "", half: bool = False) -> Block | None:
    """One of several figures at a time, chosen from a list."""
    if not (shown := [[label, figure] for label, figure in figures.items() if figure["data"]]):
        return None
    over_time = any(figure["layout"]["xaxis"]["title"]["text"] == TIME for figure in figures.values())
    return {
        "kind": "chart",
        "id": name,
        "title": title,
        "data": shown,
        "note": note,
        "half": half,
        "over_time": over_time,
    }


def texts(title: str, columns: Sequence[str], rows: Sequence[TextRow], note: str = "") -> Block | None:
    return {"kind": "texts", "title": title, "header": columns, "rows": rows, "note": note} if rows else None


def render(title: str, blocks: Sequence[Block | None]) -> Iterator[str]:
    """In pieces, since the whole page as one string takes 20 MB."""
    environment = Environment(loader=FileSystemLoader(Path(__file__).with_name("assets")), autoescape=True)
    environment.filters |= {"figure": words.figure, "finding": run_words.finding}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shown = [block for block in blocks if block]
    plotly = _plotly_script() if any(block["kind"] == "chart" for block in shown) else ()
    return environment.get_template("page.html").generate(title=title, blocks=shown, plotly=plotly, scripts=_SCRIPTS)


def _plotly_script() -> Iterator[str]:
    plotly = find_spec("plotly")  # not imported, which would take as long as drawing a small page
    assert plotly and plotly.origin
    with (Path(plotly.origin).parent / "package_data/plotly.min.js").open(encoding="utf-8") as script:
        while piece := script.read(2**16):
            yield piece
