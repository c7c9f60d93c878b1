"""Phone numbers and SIP addresses, as carriers write them."""


def is_sip(address: str) -> bool:
    return address.startswith(("sip:", "sips:"))


def with_plus(number: str) -> str:
    """For carriers that leave it off, so that agents and tools see one form of a number."""
    return f"+{number}" if number.isdecimal() and len(number) > 7 and number[0] != "0" else number
