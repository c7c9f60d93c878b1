"""Turns a Llama-shaped model into CTranslate2's 8-bit form, once, without PyTorch."""

import contextlib
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from ctranslate2 import specs
from huggingface_hub import cached_assets_path
from safetensors import safe_open

from bridge.echo.responder import ResponderError
from bridge.local.files import model_file


def converted(source: str, vocabulary: list[str]) -> Path:
    config = json.loads(model_file(source, "config.json").read_bytes())
    is_plain = not any(config.get(key) for key in ("rope_scaling", "attention_bias", "mlp_bias"))
    if config.get("model_type") != "llama" or not is_plain or "<|im_start|>" not in vocabulary:
        raise ResponderError(
            f"{source} is not built like SmolLM2; serve it yourself, and set chat_url"
        )
    weights = model_file(source, "model.safetensors").resolve()
    version = hashlib.sha256(f"{weights} {weights.stat().st_mtime_ns}".encode()).hexdigest()
    folder = Path(cached_assets_path("callbridge"), version[:16])
    if not folder.exists():
        print(f"Converting {source}, this once ...", file=sys.stderr)
        with safe_open(weights, "numpy") as tensors:
            spec = _spec(config, tensors)
        spec.register_vocabulary(vocabulary)
        spec.validate()
        spec.optimize("int8")
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            spec.save(unfinished)
            with contextlib.suppress(OSError):  # another process got there first
                Path(unfinished).rename(folder)
    return folder


def _spec(config: dict[str, Any], tensors: Any) -> Any:
    def weight(*names: str) -> Any:
        parts = [tensors.get_tensor(f"{name}.weight") for name in names]
        return np.concatenate(parts).astype(np.float32)

    spec = specs.TransformerDecoderModelSpec.from_config(
        config["num_hidden_layers"],
        config["num_attention_heads"],
        num_heads_kv=config["num_key_value_heads"],
        activation=specs.Activation.SWISH,
        ffn_glu=True,
        rms_norm=True,
        rotary_dim=0,
        rotary_interleave=False,
        rotary_base=config["rope_theta"],
    )
    spec.config.layer_norm_epsilon = config["rms_norm_eps"]
    decoder = spec.decoder
    decoder.scale_embeddings = False
    decoder.embeddings.weight = embeddings = weight("model.embed_tokens")
    decoder.projection.weight = embeddings if config["tie_word_embeddings"] else weight("lm_head")
    decoder.layer_norm.gamma = weight("model.norm")
    for number, layer in enumerate(decoder.layer):
        at, attention, ffn = f"model.layers.{number}", layer.self_attention, layer.ffn
        attention.layer_norm.gamma = weight(f"{at}.input_layernorm")
        attention.linear[0].weight = weight(*(f"{at}.self_attn.{part}_proj" for part in "qkv"))
        attention.linear[1].weight = weight(f"{at}.self_attn.o_proj")
        ffn.layer_norm.gamma = weight(f"{at}.post_attention_layernorm")
        ffn.linear_0.weight = weight(f"{at}.mlp.gate_proj")
        ffn.linear_0_noact.weight = weight(f"{at}.mlp.up_proj")
        ffn.linear_1.weight = weight(f"{at}.mlp.down_proj")
    return spec
