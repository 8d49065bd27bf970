"""Train the embedded model and write `sim/models/embedded.npz`. Needs torch; about 25 minutes on two cores.

Three phases. `grounding` teaches the base to follow images, on short documents and with extra weight on the letters
that an image settles. It must come first: a model that has learnt the text ignores images for good. `text` goes on
to long documents. `draft` trains the MTP head on the frozen base. The head is narrow and trained briefly: one as
good as its base would have nearly every draft accepted, and show no rollback.
"""

import argparse
import math
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sim.models import corpus

WIDTH = 64
HEAD_DIM = 16
FFN = 128
# Query and KV heads. A run's time goes by them, so only one layer has enough to show a kernel that pairs them wrongly.
HEADS = ((2, 1), (4, 2))
DRAFT_HEADS = (2, 1)
DRAFT_FFN = 32
EPS = 1e-5
INV_FREQ = 1e6 ** (-torch.arange(HEAD_DIM // 2, dtype=torch.float64) / (HEAD_DIM // 2))
ROPE_AXES = torch.tensor([0, 1, 2, 0, 1, 2, 0, 0])
IGNORED = -100
LONGEST = 12_800
SUBJECT_WORDS = {name: words.split() for name, words in corpus.SUBJECTS.items()}


def linear(inputs: int, outputs: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(inputs, outputs) * 0.7 / math.sqrt(inputs))


def gain() -> nn.Parameter:
    return nn.Parameter(torch.ones(WIDTH))


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, (WIDTH,), weight, EPS)


class Layer(nn.Module):
    def __init__(self, q_heads: int, kv_heads: int, ffn: int) -> None:
        super().__init__()
        self.kv_heads = kv_heads
        self.attention_norm = gain()
        self.mlp_norm = gain()
        self.qkv = linear(WIDTH, (q_heads + 2 * kv_heads) * HEAD_DIM)
        self.out = linear(q_heads * HEAD_DIM, WIDTH)
        self.gate_up = linear(WIDTH, 2 * ffn)
        self.down = linear(ffn, WIDTH)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = (norm(x, self.attention_norm) @ self.qkv).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        qk, v = qkv.tensor_split([-self.kv_heads], 1)
        low, high = qk.chunk(2, -1)
        qk = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        q, k = qk.tensor_split([-self.kv_heads], 1)
        return with_mlp(self, residual + self.attend(q, k, v).transpose(1, 2).flatten(2) @ self.out)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def with_mlp(layer: nn.Module, x: Tensor) -> Tensor:
    gate, up = (norm(x, layer.mlp_norm) @ layer.gate_up).chunk(2, -1)
    return x + (functional.silu(gate) * up) @ layer.down


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(corpus.VOCAB_SIZE, WIDTH) * 0.5)
        self.layers = nn.ModuleList(Layer(*heads, FFN) for heads in HEADS)
        self.final_norm = gain()
        self.head = linear(WIDTH, corpus.VOCAB_SIZE)
        self.draft_embedding_norm = gain()
        self.draft_hidden_norm = gain()
        self.draft_join = linear(2 * WIDTH, WIDTH)
        self.draft_layer = Layer(*DRAFT_HEADS, DRAFT_FFN)
        self.vision_patch = linear(corpus.PATCH_VALUES, FFN)
        self.vision_pool = linear(FFN, FFN)
        self.vision_out = linear(FFN, WIDTH)
        self.probe = linear(WIDTH, 64)  # reads what an image shows from its features; not saved

    def see(self, pixels: Tensor) -> Tensor:
        cells = functional.silu(pixels @ self.vision_patch)
        return functional.silu(cells + cells.mean(0) @ self.vision_pool) @ self.vision_out

    def draft(self, tokens: Tensor, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # The residual carries the embedding alone, so the hidden state arrives only through the draft's cache.
        embedded = self.embedding[tokens]
        both = [norm(embedded, self.draft_embedding_norm), norm(hidden, self.draft_hidden_norm)]
        return self.draft_layer(torch.cat(both, -1) @ self.draft_join, embedded, cos, sin)

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = norm(hidden, self.final_norm) @ self.head
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)

    def forward(self, documents: list["Document"], phase: str) -> list[Tensor]:
        """The base's loss, then those that the phase adds."""
        tokens = torch.tensor([document.tokens for document in documents])
        targets = torch.tensor([document.targets for document in documents])
        positions = torch.tensor([document.positions for document in documents])
        angles = (positions[..., ROPE_AXES] * INV_FREQ)[:, None]
        cos, sin = angles.cos().float(), angles.sin().float()
        x = self.embedding[tokens]
        for row, document in enumerate(documents):
            for start, cells, digest in document.images:
                x[row, start : start + cells] = self.see(torch.from_numpy(corpus.pixels(digest, cells)))
        shown = [
            (x[row, start], corpus.pictured(digest)) for row, d in enumerate(documents) for start, _, digest in d.images
        ]
        for layer in self.layers:
            x = layer(x, x, cos, sin)
        losses = [self.loss(x[:, :-1], targets[:, 1:])]
        pictured = torch.tensor([document.pictured for document in documents])
        if phase != "draft" and pictured[:, 1:].any():
            guesses = (torch.stack([features for features, _ in shown]) @ self.probe).reshape(-1, 16)
            losses.append(self.loss(x[:, :-1], targets.where(pictured, IGNORED)[:, 1:]))
            losses.append(functional.cross_entropy(guesses, torch.tensor([s for _, s in shown]).flatten()))
        for depth in (1, 2) if phase == "draft" else ():
            at = slice(depth - 1, -1)
            x = self.draft(tokens[:, depth:], x[:, :-1], cos[:, :, at], sin[:, :, at])
            losses.append(self.loss(x[:, :-1], targets[:, depth + 1 :]))
        return losses


class Document:
    """Stories cut and joined as prompts are, with images among them."""

    def __init__(self, rng: random.Random, length: int, image_counts: list[int]) -> None:
        self.rng = rng
        self.tokens: list[int] = []
        self.targets: list[int] = []
        self.pictured: list[bool] = []  # the letters that an image settles
        self.positions: list[tuple[int, int, int]] = []
        self.images: list[tuple[int, int, int]] = []
        self.next_position = 0
        for _ in range(rng.choice(image_counts)):
            self.add_text(int(rng.random() ** 3 * length / 9))
            self.add_image(min(1400, max(4, int((length / 5) ** rng.uniform(0.3, 1)))))
        if rng.random() < 0.25:
            piece = rng.choice([16, 64, 512])
            for _ in range(min(length // 3, length - len(self.tokens)) // piece):
                self.add_text(piece)
        self.add_text(length - len(self.tokens))

    def spread(self) -> None:
        """Skip positions here and there, so that a short document shows attention keys at every distance."""
        start = sum(self.images[-1][:2]) if self.images else 1
        cuts = [at for at in range(start, len(self.tokens)) if self.rng.random() < 1 / 120]
        skips = np.zeros(len(self.tokens), np.int64)
        for at in cuts:
            skips[at] = self.rng.randrange(2 * max(1, LONGEST - len(self.tokens)) // len(cuts) + 1)
            self.targets[at + 1 : at + 9] = [IGNORED] * len(self.targets[at + 1 : at + 9])  # their words are torn
            self.pictured[at + 1 : at + 9] = [False] * len(self.pictured[at + 1 : at + 9])
        self.positions = (np.array(self.positions) + skips.cumsum()[:, None]).tolist()

    def add_image(self, cells: int) -> None:
        rows = self.rng.randint(max(1, math.isqrt(cells) // 2), math.isqrt(cells))
        columns, origin = cells // rows, self.next_position
        self.images.append((len(self.tokens), rows * columns, self.rng.getrandbits(60)))
        self.tokens += [corpus.IMAGE_TOKEN] * (rows * columns)
        self.targets += [IGNORED] * (rows * columns)
        self.pictured += [False] * (rows * columns)
        self.positions += [(origin, origin + r, origin + c) for r in range(rows) for c in range(columns)]
        self.next_position += max(rows, columns)

    def add_text(self, length: int) -> None:
        """After an image, only words that agree with it are scored, so it outweighs any prompt text."""
        tokens: list[int] = []
        targets: list[int] = []
        pictured: list[bool] = []
        shown = [corpus.pictured(digest) for _, _, digest in self.images]
        agreement = self.rng.choice([0.3, 0.6, 0.9])
        pieces = corpus.story(self.rng.getrandbits(60))
        while len(tokens) < length:
            text, slot = next(pieces)
            scored = True
            if shown and slot in SUBJECT_WORDS:
                if scored := self.rng.random() < agreement:
                    text = SUBJECT_WORDS[slot][self.rng.choice(shown)[list(SUBJECT_WORDS).index(slot)]]
                elif self.rng.random() < 0.5:
                    text = self.rng.choice(SUBJECT_WORDS[slot])
            piece = list(text.encode())
            tokens += piece
            pictured += [scored and bool(shown) and slot in SUBJECT_WORDS and n == 0 for n in range(len(piece))]
            targets += piece if scored else [IGNORED, *piece[1:]]
        self.tokens += tokens[:length]
        self.targets += targets[:length]
        self.pictured += pictured[:length]
        self.positions += [(p, p, p) for p in range(self.next_position, self.next_position + length)]
        self.next_position += length


def batch_shape(step: int, long_from: float) -> tuple[int, int]:
    """Documents and their length. Long ones come seldom: they teach attention to stay sharp."""
    if step > long_from and step % 20 == 0:
        return 1, LONGEST
    if step > long_from / 2 and step % 4 == 0:
        return (1, 4096) if step % 8 == 0 else (2, 2048)
    return (6, 640) if step % 2 else (24, 160)


class Phase(NamedTuple):
    steps: int
    rate: float
    long_from: float | None  # the share of steps before the longest documents begin; None keeps all short
    image_counts: list[int]
    loss_weights: tuple[float, ...]


PHASES = {
    "grounding": Phase(900, 5e-3, None, [1], (1.0, 1.0, 0.5)),
    "text": Phase(2800, 5e-3, 0.3, [0, 0, 0, 1, 1, 1, 1, 2], (1.0, 0.15, 0.05)),
    "draft": Phase(1000, 1e-2, 0.1, [0, 0, 1], (0.0, 1.0, 0.5)),
}


def train(model: Model, name: str, phase: Phase) -> None:
    rng = random.Random(list(PHASES).index(name))
    for key, parameter in model.named_parameters():
        parameter.requires_grad = key.startswith("draft") == (name == "draft")
    matrices = {key: p for key, p in model.named_parameters() if p.ndim == 2 and "layer" in key}
    others = [p for key, p in model.named_parameters() if key not in matrices]
    optimisers = [
        torch.optim.Muon(matrices.values(), weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.98), weight_decay=0.05),
    ]
    schedules = [
        torch.optim.lr_scheduler.OneCycleLR(each, phase.rate, phase.steps, pct_start=0.05, cycle_momentum=False)
        for each in optimisers
    ]
    for step in range(phase.steps):
        count, length = batch_shape(step, phase.long_from * phase.steps) if phase.long_from else (16, 128)
        documents = [Document(rng, length, phase.image_counts) for _ in range(count)]
        for document in documents:
            if phase.long_from and length > 200 and rng.random() < 0.6:
                document.spread()
        losses = model(documents, name)
        model.zero_grad()
        sum(weight * loss for weight, loss in zip(phase.loss_weights, losses)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in optimisers + schedules:
            each.step()
        if step % 100 < 2:
            print(name, step, length, *(f"{loss.item():.3f}" for loss in losses), flush=True)


def save(model: Model, path: Path) -> None:
    weights = {name: value.numpy().astype(np.float16) for name, value in model.state_dict().items()}
    del weights["probe"]
    np.savez_compressed(path, inv_freq=INV_FREQ.numpy(), rope_axes=ROPE_AXES.numpy(), eps=EPS, **weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", choices=PHASES, default="grounding", help="a later phase goes on from --out")
    parser.add_argument("--out", type=Path, default=Path(corpus.__file__).with_name("embedded.npz"))
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = Model()
    if args.start != "grounding":
        base = {name: torch.tensor(value) for name, value in np.load(args.out).items() if "draft" not in name}
        model.load_state_dict(base, strict=False)
    for name in list(PHASES)[list(PHASES).index(args.start) :]:
        train(model.half().float(), name, PHASES[name])  # from the precision that is saved
        save(model, args.out)


if __name__ == "__main__":
    main()
