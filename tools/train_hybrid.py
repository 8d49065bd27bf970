"""Train the hybrid model and write `sim/models/embedded-hybrid.npz`. Needs torch; about 6 minutes on one core.

It starts from the embedded model. The first layer gets a sliding window, and a recurrent layer goes in after it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sim.models import corpus
from train_embedded import FFN, HEADS, PHASES, WIDTH, Layer, Model, gain, linear, norm, save, train, with_mlp

WINDOW = 20  # short enough for a fuzz case to pass it, and a multiple of only some block sizes
STATE = 32
RECURRENT_FFN = 32
TUNING = {
    "text": PHASES["text"]._replace(steps=900, rate=3e-3),
    "draft": PHASES["draft"]._replace(steps=400, rate=5e-3),
}


class WindowLayer(Layer):
    def __init__(self) -> None:
        super().__init__(*HEADS[0], FFN)
        self.register_buffer("window", torch.tensor(WINDOW))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each run of WINDOW queries is scored against its own keys and the run before."""
        length = q.shape[2]
        q, k, v = (functional.pad(x, (0, 0, 0, -length % WINDOW)).unflatten(2, (-1, WINDOW)) for x in (q, k, v))
        k, v = (torch.cat([x.roll(1, 2), x], 3) for x in (k, v))
        queries = torch.arange(q.shape[2] * WINDOW).reshape(-1, WINDOW, 1)
        keys = queries[:, :1] + torch.arange(-WINDOW, WINDOW)
        hidden = (keys < 0) | (keys > queries) | (keys <= queries - WINDOW)
        scores = (q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5).masked_fill(hidden, -torch.inf)
        return (scores.softmax(-1) @ v).flatten(2, 3)[:, :, :length]


class RecurrentLayer(nn.Module):
    """state = keep * state + (1 - keep) * value, where each token sets its own `keep` and `value`."""

    def __init__(self) -> None:
        super().__init__()
        self.input_norm = gain()
        self.mlp_norm = gain()
        self.value_keep_gate = linear(WIDTH, 3 * STATE)
        self.keep_bias = nn.Parameter(torch.linspace(0, 5, STATE))  # memories of 2 to 150 tokens
        self.out = linear(STATE, WIDTH)
        self.gate_up = linear(WIDTH, 2 * RECURRENT_FFN)
        self.down = nn.Parameter(0.1 * linear(RECURRENT_FFN, WIDTH).data)

    def forward(self, x: Tensor, residual: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        value, keep, gate = (norm(x, self.input_norm) @ self.value_keep_gate).chunk(3, -1)
        keep = torch.sigmoid(keep + self.keep_bias)
        state = (1 - keep) * value
        reach = 1
        while reach < x.shape[1]:
            state = state + keep * functional.pad(state[:, :-reach], (0, 0, reach, 0))
            keep = keep * functional.pad(keep[:, :-reach], (0, 0, reach, 0))
            reach *= 2
        return with_mlp(self, residual + (state * functional.silu(gate)) @ self.out)


def from_embedded(path: Path) -> Model:
    model = Model()
    model.layers[0] = WindowLayer()
    model.load_state_dict({name: torch.tensor(value) for name, value in np.load(path).items()}, strict=False)
    model.layers.insert(1, RecurrentLayer())
    return model


def main() -> None:
    models = Path(corpus.__file__).parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=models / "embedded-hybrid.npz")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = from_embedded(models / "embedded.npz")
    for name, phase in TUNING.items():
        train(model.half().float(), name, phase)
        save(model, args.out)


if __name__ == "__main__":
    main()
