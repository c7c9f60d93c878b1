"""The XML with which a webhook is answered. Every value in it is escaped."""

import re
from xml.etree.ElementTree import Element, tostring

from aiohttp import web

from bridge.carriers.base.addresses import is_sip

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def verb(tag: str, *content: Element | str, **attributes: str | None) -> Element:
    element = Element(tag, {name: value for name, value in attributes.items() if value is not None})
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend(part for part in content if isinstance(part, Element))
    return element


def document(*verbs: Element) -> str:
    return _NOT_IN_XML.sub("", tostring(verb("Response", *verbs), encoding="unicode"))


def party(address: str, sip_tag: str = "Sip", **attributes: str) -> Element:
    """Whom a Dial rings."""
    return verb(sip_tag if is_sip(address) else "Number", address, **attributes)


def answer(*verbs: Element) -> web.Response:
    return web.Response(text=document(*verbs), content_type="text/xml")
