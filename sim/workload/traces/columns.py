"""Which of a table's columns holds what."""

from collections.abc import Collection

from sim.io.table import plain
from sim.scenario.schema import Workload

_NAMES = {
    "input_len": "inputlength inputlen contexttokens numprefilltokens requesttokens inputtoks inputtokens "
    "prompttokens promptlen promptlength isl usageprompttokens usageinputtokens",
    "output_len": "outputlength outputlen generatedtokens numdecodetokens responsetokens outputtoks "
    "outputtokens completiontokens osl usagecompletiontokens usageoutputtokens",
    "arrival": "queuedts arrivedat arrivals arrivalms timestamps timestampms timestamp arrivaltime arrival "
    "starttime time datetime createdat created date",
    "hash_ids": "hashids",
    "image_tokens": "imagetokens",
    "image_ids": "imageids",
    "num_images": "numimages",
    "priority": "",  # these two are read only from a column that the scenario names
    "cached_tokens": "",
    "session": "sessionid session conversationid convid",
    "turn": "turn turnindex turnidx",
    "delay": "delay delayms thinktimems thinktimes",
    "chat_id": "chatid",
    "parent_chat_id": "parentchatid",
}
CACHED_TOKENS = ("cachedtokens", "usageprompttokensdetailscachedtokens")
LENGTHS = {"input_len", "output_len"}


def named_columns(workload: Workload) -> dict[str, str]:
    return {str(role): plain(name) for role, name in workload.columns.items()}


def find_columns(names: Collection[str], workload: Workload) -> dict[str, str]:
    """Plain names, by role. A column that the scenario names is never guessed to be a session, turn or delay."""
    named = named_columns(workload)
    found = {}
    for role, known in _NAMES.items():
        candidates = [named[role]] if role in named else known.split()
        if role in ("session", "turn", "delay") and role not in named:
            candidates = [name for name in candidates if name not in named.values()]
        if name := next((name for name in candidates if name in names), None):
            found[role] = name
    return found
