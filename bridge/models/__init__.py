"""One package per provider: its settings, and its wire messages to and from the call's events."""

from pkgutil import resolve_name

from bridge.models.base.settings import ModelSettings

# By name, so that only the providers in use are imported.
PROVIDERS = {
    "openai": "bridge.models.openai.settings:OpenAISettings",
    "openai-preview": "bridge.models.openai.settings:PreviewSettings",
    "openai-live": "bridge.models.openai_live.settings:LiveSettings",
    "azure": "bridge.models.openai.settings:AzureSettings",
    "xai": "bridge.models.xai.settings:XaiSettings",
    "backboard": "bridge.models.backboard.settings:BackboardSettings",
    "omnia": "bridge.models.omnia.settings:OmniaSettings",
    "gemini": "bridge.models.gemini.settings:GeminiSettings",
    "elevenlabs": "bridge.models.elevenlabs.settings:ElevenLabsSettings",
    "deepgram": "bridge.models.deepgram.settings:DeepgramSettings",
    "echo": "bridge.models.echo:EchoSettings",
    "local": "bridge.models.local:LocalSettings",
}


def settings_class(provider: str) -> type[ModelSettings]:
    found: type[ModelSettings] = resolve_name(PROVIDERS[provider])
    return found
