"""Text to speech, with Piper."""

import json
import re
from pathlib import Path

from piper_tts import PiperConfig, PiperVoice, SynthesisConfig

from bridge.audio.clips import Clip
from bridge.audio.formats import pcm16
from bridge.echo.responder import ResponderError
from bridge.local.files import model_file, onnx_model

_VOICES = "rhasspy/piper-voices"
_PAUSE_MS = 120
_VOLUME = 0.6  # Piper peaks at full scale, which would clip when resampled


class Voice:
    """Call it with text to get speech, with a pause after each sentence. It blocks."""

    def __init__(self, voice: str, threads: int = 1) -> None:
        if (path := Path(voice)).is_file():
            source, name = str(path.parent), path.name
        elif parts := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice):
            source, name = _VOICES, parts.expand(r"\2/\1/\3/\4/\g<0>.onnx")
        else:
            raise ResponderError(f"{voice} is neither a file nor a name like en_US-ljspeech-medium")
        config = PiperConfig.from_dict(json.loads(model_file(source, f"{name}.json").read_bytes()))
        self._piper = PiperVoice(onnx_model(model_file(source, name), threads), config)
        self._format = pcm16(config.sample_rate)

    def __call__(self, text: str) -> Clip:
        pause = self._format.silence(self._format.byte_count(_PAUSE_MS))
        sentences = self._piper.synthesize(text, SynthesisConfig(volume=_VOLUME))
        return Clip(b"".join(each.audio_int16_bytes + pause for each in sentences), self._format)
