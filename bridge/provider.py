"""The names with which to write a provider of your own. docs/python.md has an example."""

from bridge.audio.formats import ALAW, MULAW, AudioFormat, pcm16
from bridge.legs.model import (
    Failed,
    Fault,
    Model,
    ModelListener,
    ModelTraits,
    Ready,
    ResponseEnded,
    ResponseStarted,
    SessionSpec,
    SpeechStarted,
    SpeechStopped,
    ToolCalled,
    Transcribed,
    Usage,
)
from bridge.models.base.session import SocketSession
from bridge.models.base.settings import ModelSettings

__all__ = [
    "ALAW",
    "MULAW",
    "AudioFormat",
    "Failed",
    "Fault",
    "Model",
    "ModelListener",
    "ModelSettings",
    "ModelTraits",
    "Ready",
    "ResponseEnded",
    "ResponseStarted",
    "SessionSpec",
    "SocketSession",
    "SpeechStarted",
    "SpeechStopped",
    "ToolCalled",
    "Transcribed",
    "Usage",
    "pcm16",
]
