"""One module per provider: its settings, and its wire messages to and from the call's events."""

from pkgutil import resolve_name

from bridge.models.settings import ModelSettings

# By name, so that only the providers in use are imported.
PROVIDERS = {
    "openai": "bridge.models.openai:OpenAISettings",
    "openai-preview": "bridge.models.openai:PreviewSettings",
    "openai-live": "bridge.models.openai_live:LiveSettings",
    "azure": "bridge.models.openai:AzureSettings",
    "xai": "bridge.models.xai:XaiSettings",
    "backboard": "bridge.models.backboard:BackboardSettings",
    "omnia": "bridge.models.omnia:OmniaSettings",
    "gemini": "bridge.models.gemini:GeminiSettings",
    "echo": "bridge.models.echo:EchoSettings",
    "local": "bridge.models.local:LocalSettings",
}


def settings_class(provider: str) -> type[ModelSettings]:
    found: type[ModelSettings] = resolve_name(PROVIDERS[provider])
    return found
