"""What the carrier's own voice tells whoever picks up a transfer."""

from bridge.legs.languages import base_of
from bridge.legs.line import Transfer

KEY_WAIT_S = 10  # what is left of `CONFIRM_S` once the key has been asked for

# Those of Plivo's default voice, the shortest of the carriers' lists. One that a carrier lacks can
# fail the document. Of each language, the first stands for the rest.
_LANGUAGES = (
    *("da-DK", "de-DE", "en-US", "en-AU", "en-GB", "es-ES", "es-US", "fr-FR", "fr-CA"),
    *("it-IT", "nl-NL", "pl-PL", "pt-BR", "ru-RU", "sv-SE"),
)


def key_prompt(key: str) -> str:
    return f"Press {key} to take the call."


def summary_language(transfer: Transfer) -> str | None:
    """None leaves it to the carrier's default voice, which is American English."""
    near = [tag for tag in _LANGUAGES if base_of(tag) == base_of(transfer.language)]
    tag = transfer.language if transfer.language in near else next(iter(near), None)
    return None if tag == "en-US" else tag
