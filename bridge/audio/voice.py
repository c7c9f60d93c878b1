"""Tells a voice from other sound, with a small network of our own.

It sees the spectra of the last half second. The first layers read each spectrum alone, and each
later one joins three neighbours, until one row is left. `python -m scripts.detection.train` makes
the weights.
"""

from functools import cache
from pathlib import Path

import numpy as np

from bridge.audio.spectra import Floats

WEIGHTS = Path(__file__).with_name("voice.npz")
ROWS = 27
_FAINTEST = np.float32(0.5)  # of a bin: about what G.711 adds by rounding


def features_of(spectra: Floats) -> Floats:
    features: Floats = np.log(spectra + _FAINTEST)
    return features


@cache
def _layers() -> list[tuple[Floats, Floats]]:
    """Each layer's weights, and its bias negated and repeated for every row.

    A layer's relu(x + bias) is max(x, -bias) + bias. That last term is moved into the next layer's
    bias, which leaves one fast step between two arrays of the same shape.
    """
    with np.load(WEIGHTS) as stored:
        arrays = [array.astype(np.float32) for array in stored.values()]
    layers, owed = [], np.zeros((ROWS, len(arrays[0])), np.float32)
    for weights, bias in zip(arrays[::2], arrays[1::2], strict=True):
        owed = owed.reshape(-1, len(weights)).dot(weights) + bias
        layers.append((weights, -owed))
    return layers


def judge(spectra: Floats) -> tuple[float, float]:
    """The log odds that the last of these `ROWS` is a voice, and that they hold spoken words.

    The first is known within a few frames, and the second is the more reliable.
    """
    *hidden, (last_weights, last_floor) = _layers()
    rows = features_of(spectra)
    for weights, floor in hidden:
        rows = rows.reshape(-1, len(weights)).dot(weights)
        np.maximum(rows, floor, out=rows)
    [[voice, words]] = (rows.dot(last_weights) - last_floor).tolist()
    return voice, words
