"""English speech to text, with Moonshine."""

import json

import numpy as np
from tokenizers import Tokenizer

from bridge.audio.clips import Clip
from bridge.audio.formats import PCM_16K
from bridge.local.files import model_file, onnx_model

_MAX_TOKENS_PER_S = 7  # beyond any speaker: the model is repeating itself
_SILENT_PEAK = 0.002
_MARGIN_SAMPLES = 2400


class Recogniser:
    """Call it with one turn's audio to get the words, or "" for silence. It blocks."""

    def __init__(self, source: str, threads: int = 1) -> None:
        self._config = json.loads(model_file(source, "config.json").read_bytes())
        self._tokenizer = Tokenizer.from_file(str(model_file(source, "tokenizer.json"))).compile()
        self._encoder, self._decoder = (
            onnx_model(model_file(source, f"onnx/{part}_quantized.onnx"), threads)
            for part in ("encoder_model", "decoder_model_merged")
        )

    def __call__(self, speech: Clip) -> str:
        samples = np.frombuffer(speech.in_format(PCM_16K), "<i2") / np.float32(32768)
        if (peak := np.abs(samples).max(initial=0)) < _SILENT_PEAK:
            return ""
        # Its words vary with the length of the silence around them, so that is always the same.
        sound = np.flatnonzero(np.abs(samples) > peak / 50)
        samples = np.pad(samples, _MARGIN_SAMPLES)[sound[0] : sound[-1] + 2 * _MARGIN_SAMPLES]
        (heard,) = self._encoder.run(None, {"input_values": samples[None]})
        heads = self._config["decoder_num_key_value_heads"]
        empty = np.zeros((1, heads, 0, self._config["hidden_size"] // heads), np.float32)
        past = {each.name: empty for each in self._decoder.get_inputs() if "past" in each.name}
        tokens = [self._config["decoder_start_token_id"]]
        for step in range(4 + len(samples) * _MAX_TOKENS_PER_S // PCM_16K.rate_hz):
            inputs = {"input_ids": [tokens[-1:]], "use_cache_branch": [step > 0]}
            logits, *present = self._decoder.run(
                None, {"encoder_hidden_states": heard, **inputs, **past}
            )
            tokens.append(int(logits[0, -1].argmax()))
            if tokens[-1] == self._config["eos_token_id"]:
                break
            # The encoder's attention cache is computed by the first step only.
            past |= {k: v for k, v in zip(past, present, strict=True) if not step or "decoder" in k}
        return str(self._tokenizer.decode(tokens)).strip()
