"""How the process is told which models to load."""

import argparse
from dataclasses import asdict, dataclass
from importlib.util import find_spec

from bridge.settings import needs_extra

KEY_VARIABLE = "CALLBRIDGE_LOCAL_KEY"
CHAT_KEY_VARIABLE = "CALLBRIDGE_CHAT_KEY"
_EXTRA = "ctranslate2 huggingface_hub ml_dtypes onnxruntime piper_tts safetensors tokenizers"


@dataclass(frozen=True)
class Models:
    name: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    transcriber: str = "onnx-community/moonshine-base-ONNX"
    voice: str = "en_US-ljspeech-medium"
    chat_url: str = ""
    threads: int = 1

    def arguments(self) -> list[str]:
        return [f"--{key.replace('_', '-')}={value}" for key, value in asdict(self).items()]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bridge.local",
        description="Serves the local voice agent over the Realtime protocol.",
        epilog=f"Clients must give the key in {KEY_VARIABLE}, which is needed beyond loopback. "
        f"The chat server's key goes in {CHAT_KEY_VARIABLE}.",
    )

    def option(flag: str, default: str | int, purpose: str) -> None:
        note = "; default: %(default)s" if default else ""
        parser.add_argument(flag, type=type(default), default=default, help=purpose + note)

    option("--host", "127.0.0.1", "the address to listen on")
    option("--port", 8765, "the port")
    option("--name", Models.name, "the chat model: a hub name, a folder, or its name at CHAT_URL")
    option("--transcriber", Models.transcriber, "a Moonshine model: a hub name or a folder")
    option("--voice", Models.voice, "a Piper voice: a name or an .onnx file")
    option("--chat-url", Models.chat_url, "an OpenAI-compatible server, up to /v1")
    option("--threads", Models.threads, "for each model")
    parser.add_argument("--inherit", type=int, nargs=2, help=argparse.SUPPRESS)
    return parser


def install_hint() -> str | None:
    """What to do about the optional extra, if it is missing."""
    return None if all(map(find_spec, _EXTRA.split())) else needs_extra("local")
