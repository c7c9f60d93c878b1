"""The `{{placeholders}}` that an agent's instructions may use."""

import re

PLACEHOLDER = re.compile(r"\{\{\s*(params\.[^{}\n]*?|[\w.-][\w .-]*?)\s*\}\}")
_NAMES = ("caller", "dialled", "time", "open", "forwarded_from", "verification")


def placeholders(template: str) -> set[str]:
    """The names that a template uses; an unknown one is refused."""
    names = set(PLACEHOLDER.findall(template))
    for name in names:
        if name not in _NAMES and not name.startswith(("params.", "headers.")):
            known = ", ".join(
                f"{{{{{each}}}}}" for each in (*_NAMES, "params.NAME", "headers.NAME")
            )
            raise ValueError(f"{{{{{name}}}}} is not a placeholder; use one of {known}")
    return names
