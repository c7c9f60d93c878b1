"""What a line says of where a call came from, in one form and of bounded length."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated

from bridge.legs.facts import CallFacts
from bridge.settings import shaped

MAX_HEADERS = 20
_MAX_HEADER_CHARS = 256
_MAX_NUMBER_CHARS = 128  # it may be a SIP address
_MAX_VERDICT_CHARS = 64

HeaderName = Annotated[
    str, shaped(r"[Xx]-[A-Za-z0-9_.-]{1,62}", 'must be the name of an X- header, such as "X-Site"')
]


def with_origin(
    facts: CallFacts,
    chosen: Iterable[str],
    headers: Iterable[tuple[str, str]],
    forwarded_from: str | None = None,
    verification: str | None = None,
) -> CallFacts:
    """The facts, with the `chosen` headers among all that the call carries.

    Names match in any case, and are kept as the config spells them. Of repeats, the first counts.
    """
    carried = {name.lower(): value for name, value in reversed(list(headers))}
    kept = {name: carried[name.lower()] for name in chosen if name.lower() in carried}
    if forwarded_from == facts.to_number:  # some networks say so of a call that came directly
        forwarded_from = None
    return replace(
        facts,
        forwarded_from=(forwarded_from or "")[:_MAX_NUMBER_CHARS] or None,
        verification=(verification or "")[:_MAX_VERDICT_CHARS] or None,
        headers={name: value[:_MAX_HEADER_CHARS] for name, value in kept.items()},
    )
