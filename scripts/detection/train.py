"""Trains the network in bridge/audio/voice.py. bridge/audio/voice.md says how to run this."""

import argparse
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bridge.audio import voice
from scripts.detection.examples import make_examples

BATCH = 64
SILENCE = float(voice.features_of(np.zeros(1, np.float32))[0])


class Network(nn.Module):
    """Judges every row of a stretch at once, as `voice.judge` does its last."""

    def __init__(self, bins: int, widths: tuple[int, ...] = (96, 48), joined: int = 64) -> None:
        super().__init__()
        self.per_row = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise((bins, *widths)))
        self.joining = nn.ModuleList(
            nn.Linear(3 * width, joined) for width in (widths[-1], joined, joined)
        )
        self.last = nn.Linear(joined, 2)
        # Most of a row's mean is its loudness, which says little. Training is faster without it.
        self.levelling = (torch.eye(bins) - 0.8 / bins) / 1.2

    def forward(self, features: Tensor) -> Tensor:
        rows = nn.functional.pad(features, (0, 0, voice.ROWS - 1, 0), value=SILENCE)
        rows = rows @ self.levelling
        for layer in self.per_row:
            rows = layer(rows).relu()
        for layer, step in zip(self.joining, (1, 3, 9), strict=True):
            neighbours = (rows[:, : -2 * step], rows[:, step:-step], rows[:, 2 * step :])
            rows = layer(torch.cat(neighbours, dim=2)).relu()
        return self.last(rows)

    @torch.no_grad()
    def save(self, path: Path) -> None:
        layers = (*self.per_row, *self.joining, self.last)
        arrays = [each for layer in layers for each in (layer.weight.T, layer.bias)]
        arrays[0] = self.levelling @ arrays[0]
        np.savez(path, *(each.detach().half().contiguous().numpy() for each in arrays))


def disguised(features: Tensor) -> Tensor:
    """With another colour and loudness each time, so that no example can be learnt by heart."""
    count, _, bins = features.shape
    colour = nn.functional.interpolate(torch.randn(count, 1, 10), bins, mode="linear")
    above_silence = (features - SILENCE).clamp(0, 1)
    return features + above_silence * (0.35 * colour + 0.3 * torch.randn(count, 1, 1))


def fit(network: Network, features: Tensor, labels: Tensor, epochs: int) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    batches = len(features) // BATCH
    rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, epochs * batches, pct_start=0.1)
    for epoch in range(epochs):
        total = 0.0
        for batch in torch.randperm(len(features))[: batches * BATCH].view(batches, BATCH):
            truth, weights = labels[batch].float().split(2, dim=2)
            with torch.autocast("cpu"):  # in 16 bits, which is as good and faster
                odds = network(disguised(features[batch].float()))
            loss = nn.functional.binary_cross_entropy_with_logits(odds.float(), truth, weights)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            rate.step()
            total += loss.item()
        print(f"epoch {epoch + 1}: loss {total / batches:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the folder that holds all the sources")
    parser.add_argument("--examples", type=int, default=120_000, help="of 3 s each")
    parser.add_argument("--epochs", type=int, default=24)
    parser.add_argument("--out", type=Path, default=voice.WEIGHTS)
    args = parser.parse_args()
    features, labels = map(torch.from_numpy, make_examples(args.recordings, args.examples))
    torch.manual_seed(0)
    network = Network(features.shape[2])
    fit(network, features, labels, args.epochs)
    network.save(args.out)


if __name__ == "__main__":
    main()
