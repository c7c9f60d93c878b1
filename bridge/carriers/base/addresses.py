"""Phone numbers and SIP addresses, as carriers write them."""

import re

_E164 = re.compile(r"(?:sips?:)?(\+[1-9][0-9]{6,14})(?:[@;].*)?")


def is_sip(address: str) -> bool:
    return address.startswith(("sip:", "sips:"))


def e164_in(address: str) -> str | None:
    """The phone number that an address is, or that a SIP address has as its user."""
    found = _E164.fullmatch(address)
    return found[1] if found else None


def with_plus(number: str) -> str:
    """For carriers that leave it off, so that agents and tools see one form of a number."""
    return f"+{number}" if number.isdecimal() and len(number) > 7 and number[0] != "0" else number
