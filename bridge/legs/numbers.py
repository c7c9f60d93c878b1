"""What can be told from a phone number."""

import phonenumbers


def region_of(number: str | None) -> str | None:
    """The country, such as "US", whose national numbers share this one's country code."""
    try:
        country_code = phonenumbers.parse(number or "").country_code or 0
    except phonenumbers.NumberParseException:
        return None
    return phonenumbers.region_code_for_country_code(country_code)
