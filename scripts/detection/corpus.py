"""The public recordings that the classifier learns from. bridge/audio/voice.md credits them."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bridge.audio.clips import ClipError
from scripts.detection.signals import RATE_HZ, read_samples

_SOUND_FILE = re.compile(r"\.(wav|ogg|opus|flac|mp3)$")
_NOT_WORDS = "beep|tone|silence|monkeys|confbridge-(join|leave)"
_MOST_FILES = 1500  # of one source
_LONGEST_S = 60


@dataclass(frozen=True)
class Source:
    folder: str
    share: float  # of the examples, beside the others of its list
    only: str = ""  # a pattern for the paths that count
    never: str = "^$"

    def read(self, root: Path) -> list[NDArray[np.float32]]:
        paths = [
            path
            for path in sorted((root / self.folder).rglob("*"))
            if _SOUND_FILE.search(name := str(path.relative_to(root / self.folder)))
            and re.search(self.only, name)
            and not re.search(self.never, name)
        ]
        if not paths:
            raise SystemExit(f"no recordings in {root / self.folder}: see bridge/audio/voice.md")
        recordings = []
        for path in paths[:: 1 + len(paths) // _MOST_FILES]:
            try:
                samples = read_samples(path)[: _LONGEST_S * RATE_HZ]
            except ClipError as error:
                print(f"left out: {error}")
                continue
            if len(samples) > RATE_HZ // 10 and np.abs(samples).max() > 100:
                recordings.append(samples.astype(np.float32))
        return recordings


SPEECH = (
    Source("LibriSpeech", 6),
    Source("usr/share/asterisk/sounds", 2, never=f"{_NOT_WORDS}|June|Menardi"),
    Source("usr/share/codec2/wav", 0.7, "all|ve9qrp|vk5qi|mmt1|wia"),
    Source("usr/share/games/fillets-ng/sound", 2.5, r"/(cs|nl)/.*-[mv]-"),
    Source("usr/share/games/hedgewars/Data/Sounds/voices", 0.6, never="Robot|Singer|Oo|Ow|Jump"),
    Source("usr/share/klettres", 1.5),
    Source("usr/share/ktuberling/sounds", 1.5),
    Source("usr/share/tuxpaint/stamps", 2, "_desc"),
    Source("free-spoken-digit-dataset/recordings", 1),
    Source("wake-word-benchmark/audio", 3.5),
)
OTHER_SOUNDS = (
    Source("ESC-10", 3, r"/[234]-"),
    Source("ESC-10", 4, r"(Dog|Baby|sneeze|Chainsaw|Rooster).*/[234]-"),
    Source("donateacry-corpus/donateacry_corpus_cleaned_and_updated_data", 1.2, never="/[0-3]"),
    Source("usr/share/asterisk/moh", 0.5),
    Source("usr/share/games/fillets-ng/music", 0.3),
    Source("usr/share/games/hedgewars/Data/Music", 0.5),
    Source("usr/share/games/hedgewars/Data/Sounds", 0.5, never="voices|hell|hog|hoo|count|custom"),
    Source(
        "usr/share/games/lincity-ng/sounds", 0.8, never="Market|School|Sports|Univ|Health|Resid"
    ),
    Source("usr/share/sonic-pi/samples", 0.6),
    Source("usr/share/tuxpaint/stamps", 1.2, never="_desc|symbols|seasonal|space|roadsigns"),
)
