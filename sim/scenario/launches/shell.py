"""Shell text as commands, and words with their variables expanded. `shlex` would lose which parts were quoted."""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from sim.core import limits
from sim.core.errors import InputError
from sim.scenario.launches.records import Place

_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)"
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_REFERENCE = rf"\${_PARENTHESES}|\${_BRACES}|\$[A-Za-z_]\w*+|\$[\d@*]|`[^`\n]*+`"
_SINGLE_QUOTED = r"'[^']*+'"
_DOUBLE_QUOTED = rf'"(?:\\.|{_REFERENCE}|[^"\\])*+"'
_PLACEHOLDER = r"<[\w./-]+>"  # as in <MODEL>
_CONTINUATION = r"[\\`^][^\S\n]*+\n"  # of sh, PowerShell and cmd
_TOKEN = re.compile(
    rf"(?P<space>[^\S\n]+|{_CONTINUATION}|\\(?:\s|\Z)|#[^\n]*|```\w*)"
    rf"|(?P<redirect>(?!{_PLACEHOLDER})(?:<<<|<<-?|&>>?|\d?>[>&|]?|\d?<&?))"
    r"|(?P<operator>&&|\|\||;;|[;&|()\n])"
    rf"""|(?P<word>(?:{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|{_REFERENCE}|\\\S|{_PLACEHOLDER}|[^\s'"\\;&|()<>])++)""",
    re.S,
)
_PART = re.compile(
    rf"(?P<single>{_SINGLE_QUOTED})|(?P<double>{_DOUBLE_QUOTED})|(?P<reference>{_REFERENCE})|\\?(?P<plain>.)", re.S
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\(?P<escaped>["\\$`\n])|{_REFERENCE}', re.S)
_VARIABLE = re.compile(r"\$\{?(?P<name>\w+|[@*])(?:\[[@*]\])?(?:(?P<colon>:?)(?P<rule>[-=+?])(?P<word>.*)\}|\}?)", re.S)
# People paste lines without their backslashes, and no command starts as these do.
_GOES_ON = re.compile(r"(?:\s|#[^\n]*+)*+(?:--?[A-Za-z]|\d+(?:\.\d+)?\s|'\{)")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


@dataclass
class Command:
    after: str  # the operator before it
    words: list[str] = field(default_factory=list)  # with their quotes
    redirects: dict[str, str] = field(default_factory=dict)  # by operator
    here_document: str | None = None


def commands(text: str, source: str) -> list[Command]:
    """An array's assignment is a command whose first word ends in "=(", and whose other words are the items."""
    found = [Command(after="")]
    waiting: list[Command] = []  # for their here-documents
    redirect = ""
    in_array = False
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            line = text.count("\n", 0, position) + 1
            raise InputError(f"{source}: line {line} of the command cannot be split into words. Close its quotes.")
        position = token.end()
        command = found[-1]
        if token["redirect"]:
            redirect = token[0].replace("<<-", "<<")
        elif token["word"] and redirect:
            command.redirects[redirect] = token[0]
            if redirect == "<<":
                waiting.append(command)
            redirect = ""
        elif token["word"]:
            command.words.append(token[0])
        elif token[0] == "(" and command.words and command.words[-1].endswith("="):
            found.append(Command(command.after, [command.words.pop() + "("]))
            in_array = True
        elif token[0] == "\n" and waiting:
            for reader in waiting:
                reader.here_document, position = _here_document(text, position, reader.redirects["<<"])
            waiting = []
            found.append(Command(after="\n"))
        elif token[0] == "\n" and (in_array or _goes_on(command, text, position)):
            continue
        elif token["operator"]:
            found.append(Command(after=token[0]))
            redirect = ""
            in_array = False
    return [command for command in found if command.words]


def _goes_on(command: Command, text: str, position: int) -> bool:
    return not command.words or command.words[-1] == "serve" or bool(_GOES_ON.match(text, position))


def _here_document(text: str, start: int, delimiter: str) -> tuple[str, int]:
    """Its text, and where the script goes on."""
    name = re.escape(delimiter.strip("'\"\\"))
    end = re.compile(rf"^[^\S\n]*+{name}[^\S\n]*$", re.M).search(text, start)
    return (text[start : end.start()], end.end()) if end else (text[start:], len(text))


def split(text: str, source: str) -> list[str]:
    """The words of a command that no shell reads, such as Compose's: quotes are removed and nothing is expanded."""
    words = [word for command in commands(text, source) for word in command.words]
    return ["".join(map(_unquoted, _PART.finditer(word))) for word in words]


def _unquoted(part: re.Match[str]) -> str:
    if part["double"]:
        return re.sub(r'\\(["\\])', r"\1", part[0][1:-1])
    return part[0][1:-1] if part["single"] else part["plain"] or part[0]


def expand(word: str, place: Place) -> list[str]:
    """The words that a shell makes of one. A reference that cannot be resolved stays as it is written."""
    array = _VARIABLE.fullmatch(word.strip('"'))
    if array and not array["rule"] and word[0] == '"' and array["name"] in place.arrays:
        return list(place.arrays[array["name"]])
    fields: list[str | None] = [None]
    for part in _PART.finditer(word):
        pieces = [_expanded(part, place)]
        if part["reference"] and pieces != [part[0]]:
            pieces = re.split(r"\s+", pieces[0])
        if pieces[0] or not part["reference"]:
            fields[-1] = (fields[-1] or "") + pieces[0]
        fields.extend(piece or None for piece in pieces[1:])
    return [text for text in fields if text is not None]


def expand_whole(word: str, place: Place) -> str:
    """As in an assignment, where a value is not split into words."""
    return _within_limit("".join(_expanded(part, place) for part in _PART.finditer(word)), place)


def _expanded(part: re.Match[str], place: Place) -> str:
    if part["double"]:
        return substitute(part[0][1:-1], place)
    return _resolved(part[0], place) if part["reference"] else _unquoted(part)


def substitute(text: str, place: Place) -> str:
    """As within double quotes."""

    def replacement(match: re.Match[str]) -> str:
        return match["escaped"].strip("\n") if match["escaped"] else _resolved(match[0], place)

    return _within_limit(_IN_DOUBLE_QUOTES.sub(replacement, text), place)


def substitute_variables(text: str, place: Place) -> str:
    """Where no shell is at work, so that a backslash is an ordinary character."""
    return _within_limit(re.sub(_REFERENCE, lambda match: _resolved(match[0], place), text), place)


def _within_limit(text: str, place: Place) -> str:
    if len(text) > limits.CONFIG_BYTES // 16:
        raise InputError(f"{place.source}: a word grows past 1 MiB as its variables are expanded. Shorten it.")
    return text


def _resolved(reference: str, place: Place) -> str:
    if reference in ("$(pwd)", "$PWD", "${PWD}"):
        return str(place.folder.absolute())
    if reference.startswith("$(("):
        return _calculated(reference, place)
    match = _VARIABLE.fullmatch(reference)
    if match is None:  # a command, which we never run
        return reference
    name = match["name"].replace("*", "@")
    value = " ".join(place.arrays[name]) if name in place.arrays else place.variables.get(name)
    is_set = bool(value) if match["colon"] else value is not None
    if match["rule"] == "+":
        return expand_whole(match["word"], place) if is_set else ""
    if match["rule"] in ("-", "=") and not is_set:
        value = expand_whole(match["word"], place)
        if match["rule"] == "=":
            place.variables[name] = value
    return reference if value is None else value


def _calculated(reference: str, place: Place) -> str:
    """Sums and products of whole numbers, as in $((NODES * 8))."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        return int(place.variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))

    try:
        return str(value(ast.parse(substitute(reference[3:-2], place).strip(), mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return reference


def assignments(text: str, source: str) -> Iterator[tuple[str, str]]:
    """The variables of a .env file, with the quotes still on their values."""
    for command in commands(text, source):
        for word in command.words:
            name, equals, value = word.partition("=")
            if equals:
                yield name, value
