"""From a `provider` to its settings: one of ours by name, or a user's as "module:Class"."""

import inspect
from pathlib import Path
from typing import Any

from pydantic import ValidationError, ValidationInfo

from bridge import models
from bridge.legs.model import ModelTraits
from bridge.models.base.settings import ModelSettings
from bridge.settings import WrongKey, blaming, suggestion
from bridge.tools.importing import import_callable


def is_users_own(provider: str) -> bool:
    return ":" in provider


def provider_class(provider: str, folder: Path, *, is_reload: bool = False) -> type[ModelSettings]:
    """Raises `ValueError`. A user's module is looked for in `folder` first."""
    if provider in models.PROVIDERS:
        return models.settings_class(provider)
    if not is_users_own(provider):
        problem = f'"{provider}" is unknown' if provider else "is missing"
        own = 'write one of your own as "module:Class"'
        advice = own if "." in provider else suggestion(provider, models.PROVIDERS)
        raise ValueError(f"{problem}; {advice}")
    found = import_callable(provider, folder, "class", is_reload=is_reload)
    if not (isinstance(found, type) and issubclass(found, ModelSettings)):
        raise ValueError(f"{provider} must be a subclass of bridge.provider.ModelSettings")
    if inspect.isabstract(found):
        raise ValueError(
            f"{provider} must define {' and '.join(sorted(found.__abstractmethods__))}"
        )
    return found


def read_model(table: Any, info: ValidationInfo) -> ModelSettings:
    if not isinstance(table, dict):
        raise ValueError('must be a table, with a line such as provider = "openai"')
    provider, context = str(table.get("provider", "")), info.context or {}
    folder = Path(context.get("folder", ".")).resolve()
    with blaming("provider"):
        kind = provider_class(provider, folder, is_reload=context.get("is_reload", False))
    try:
        settings = kind.model_validate(table, context=info.context)
        traits: object = settings.traits
    except Exception as error:
        if isinstance(error, ValidationError) or not is_users_own(provider):
            raise
        raise WrongKey("provider", f"{provider} raised {type(error).__name__}: {error}") from None
    if not isinstance(traits, ModelTraits):
        raise WrongKey("provider", f"{provider}.traits must be a property that gives ModelTraits")
    return settings
