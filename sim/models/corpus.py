"""The small world that the embedded model was trained on, and that its prompts are drawn from.

A story has a cast: favourite colours, creatures, places and things, so the whole context bears on each word.
A picture shows one of each. Changing this file means training again (`tools/train_embedded.py`).
"""

import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sim_kernels.noise import Stream, make_key, uniform

VOCAB_SIZE = 128
IMAGE_TOKEN = 1
PATCH_VALUES = 48  # 4 x 4 pixels of three channels

# Words of one subject start with different letters, so one token settles the word.
SUBJECTS = {
    "colour": "amber blue crimson dusty emerald golden ivory lilac mossy olive pink rosy silver teal violet white",
    "creature": "badger crow deer eagle fox goat heron jackal lynx mole newt otter pony rabbit swan toad",
    "place": "attic bridge cellar dune field garden harbour island lake meadow orchard pier quarry river station tower",
    "thing": "apple basket candle drum feather glove hat jar kite lantern map needle pebble ribbon spoon whistle",
}
_FILLERS = {
    "moves": "sleeps sings waits walks wanders dances dreams hides hums rests runs listens lingers paces "
    "plays shivers sits stands stretches swims whispers works yawns climbs crouches grumbles laughs "
    "marches mutters naps prowls shelters skips stumbles trembles",
    "handles": "carries counts drops finds guards holds keeps lifts loses mends paints polishes sells shakes "
    "shows studies trades washes weighs wraps borrows buries catches cleans fetches forgets offers packs "
    "remembers returns",
    "meets": "follows greets watches visits feeds calls chases draws helps notices praises questions "
    "startles teaches thanks warns admires answers comforts",
    "near": "by near behind beside beyond below above inside outside past around across under",
    "how": "slowly softly gladly sadly quietly quickly proudly politely bravely brightly calmly carefully "
    "eagerly gently happily kindly lazily loudly neatly nervously patiently shyly silently warmly wisely",
    "when": "Today Tonight Later Lately Sometimes Soon Still Now Next Often Once Meanwhile Afterwards Again "
    "Finally First Perhaps Suddenly",
    "who": "baker barber captain carpenter cook doctor driver farmer fisher gardener judge miller miner "
    "neighbour nurse painter pilot poet porter sailor shepherd singer smith tailor teacher weaver",
    "mood": "bold busy careful cheerful clever curious gentle grumpy hungry lonely lucky merry modest old "
    "patient proud restless shy sleepy stubborn tired weary young",
    "weather": "rain snow wind mist frost fog storm sunlight moonlight thunder breeze drizzle shadow tide",
    "changes": "fades falls gathers grows lifts passes returns rises settles spreads stops turns",
}
_SENTENCES = [
    "The {colour} {creature} {moves} {near} the {place}.",
    "The {colour} {creature} {handles} its {thing} {how}.",
    "The {colour} {creature} {handles} its {thing} {near} the {place}.",
    "{when}, the {colour} {creature} {moves} {how}.",
    "{when}, one {creature} {handles} its {thing} and {moves}.",
    "One {creature} {meets} our {mood} {who} {near} the {place}.",
    "Our {who} {meets} the {colour} {creature}.",
    "At the {place}, our {mood} {who} {handles} that {thing}.",
    "That {thing} lies {near} the {place} while {weather} {changes}.",
    "When {weather} {changes}, the {colour} {creature} {moves}.",
]
_WORDS = {name: words.split() for name, words in (SUBJECTS | _FILLERS).items()}
_TEMPLATES = [sentence.replace("}", "{").split("{") for sentence in _SENTENCES]
_CHOICES = len(_WORDS["colour"])
_CAST_SHARE = 0.75


def story(key: int) -> Iterator[tuple[str, str]]:
    """An endless story as (text, slot) pieces; the slot is empty for the fixed parts of a sentence."""
    draw = random.Random(key).random  # the one method whose sequence Python keeps between versions
    cast = {name: [_WORDS[name][int(draw() * _CHOICES)] for _ in range(2)] for name in SUBJECTS}
    while True:
        for index, part in enumerate(_TEMPLATES[int(draw() * len(_TEMPLATES))]):
            if index % 2 == 0:
                yield part, ""
            else:
                words = cast[part] if part in cast and draw() < _CAST_SHARE else _WORDS[part]
                yield words[int(draw() * len(words))], part
        yield " ", ""


def text_tokens(key: int, length: int) -> list[int]:
    """The first `length` characters of a story, so a shorter cut is a prefix of a longer one."""
    text = bytearray()
    for piece, _ in story(key):
        if len(text) >= length:
            break
        text += piece.encode()
    return list(text[:length])


def pictured(digest: int) -> list[int]:
    """Which colour, creature, place and thing the image with this digest shows."""
    return [make_key(Stream.PIXELS, digest, subject) % _CHOICES for subject in range(len(SUBJECTS))]


def pixels(digest: int, cells: int) -> NDArray[np.float32]:
    """The image as [cells, PATCH_VALUES]: a pattern for each thing that it shows, under noise."""
    values = np.arange(PATCH_VALUES)
    patterns = sum(
        uniform(make_key(Stream.PIXELS, -1, subject, choice), values) - 0.5
        for subject, choice in enumerate(pictured(digest))
    )
    grain = uniform(make_key(Stream.PIXELS, digest), np.arange(cells * PATCH_VALUES)) - 0.5
    return np.asarray(2 * patterns + 2 * grain.reshape(cells, PATCH_VALUES), np.float32)
