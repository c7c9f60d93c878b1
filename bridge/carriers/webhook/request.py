"""A request from a carrier."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from aiohttp import web

from bridge.carriers.base.rest import as_object

_MAX_FIELDS = 500


def _is_capitalised(name: str) -> bool:
    return name[:1].isupper()


@dataclass(frozen=True)
class Webhook:
    """The parts that a signature may cover. Each view of them is parsed on first use."""

    method: str
    url: str  # the public one, built from the config and never from Host
    headers: Mapping[str, str]
    body: bytes

    @cached_property
    def query(self) -> list[tuple[str, str]]:
        return _pairs(urlsplit(self.url).query)

    @cached_property
    def form(self) -> list[tuple[str, str]]:
        is_form = "x-www-form-urlencoded" in self.headers.get("Content-Type", "")
        return _pairs(self.body.decode(errors="replace")) if is_form else []

    @cached_property
    def json(self) -> dict[str, Any]:
        return as_object(self.body)

    @cached_property
    def fields(self) -> dict[str, str]:
        if self.method != "POST":
            return dict(self.query)
        # The body decides how it is read, as Content-Type is not signed.
        return _strings(self.json) or dict(self.form)

    @property
    def sip_headers(self) -> list[tuple[str, str]]:
        """The call's own, which most carriers pass on as fields with this prefix."""
        prefix, fields = "SipHeader_", self.fields.items()
        return [
            (key.removeprefix(prefix), value) for key, value in fields if key.startswith(prefix)
        ]

    def params(self, is_carriers: Callable[[str], bool] = _is_capitalised) -> dict[str, str]:
        """What the user put in the URL. A GET mixes in the carrier's own fields."""
        is_post = self.method == "POST"
        return {name: value for name, value in self.query if is_post or not is_carriers(name)}


def _strings(body: dict[str, Any]) -> dict[str, str]:
    """Those in an object of the body are named like "dtmf.digits"."""
    objects = ((name, value) for name, value in body.items() if isinstance(value, dict))
    nested = {f"{name}.{key}": value for name, each in objects for key, value in each.items()}
    return {name: value for name, value in (nested | body).items() if isinstance(value, str)}


def _pairs(text: str) -> list[tuple[str, str]]:
    try:
        return parse_qsl(text, keep_blank_values=True, max_num_fields=_MAX_FIELDS)
    except ValueError:
        raise web.HTTPBadRequest(text=f"More than {_MAX_FIELDS} fields.") from None
