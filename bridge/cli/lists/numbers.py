"""A cell's phone number, in the form that carriers take."""

import re
import unicodedata

import phonenumbers
from phonenumbers import (
    NumberParseException,
    PhoneNumber,
    PhoneNumberFormat,
    PhoneNumberType,
    ValidationResult,
)

_PUNCTUATION = r"\s().\-/\u2010-\u2015\u2212"
_NUMBER = re.compile(rf"\(?\+?[0-9{_PUNCTUATION}]+")
_DATE = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}")
_SCIENTIFIC = re.compile(r"\+?\d([.,]\d+)?[eE]\+?\d+")
_ROUNDED = re.compile(r"[1-9]\d{5,}0{5}")  # 1.20256E+10, written out again
_DIRECTION_MARKS = dict.fromkeys([*range(0x200B, 0x2010), *range(0x202A, 0x202F), 0xFEFF])
_WRAPPED = re.compile(r'="(.*)"|(?:\'|tel:)(.*)')  # how exports keep a number as text
_FORMAT_AS_TEXT = "format the column as text and enter it again"


class BadNumber(ValueError):
    """The text says why, and does not repeat the number."""


def resembles_number(cell: str) -> bool:
    """Whether a cell was meant as a phone number, even if it has been ruined."""
    text = _unwrapped(cell)
    if _NUMBER.fullmatch(text) and not _DATE.fullmatch(text):
        return sum(map(str.isdigit, text)) >= 7
    return text.startswith("sip:") or bool(_SCIENTIFIC.fullmatch(text))


def dialable(cell: str, region: str | None) -> str:
    """E.164, or a SIP address as it is. Raises `BadNumber`."""
    text = _unwrapped(cell)
    if not text:
        raise BadNumber("there is no phone number")
    if text.startswith("sip:"):
        return text
    if _SCIENTIFIC.fullmatch(text) or _ROUNDED.fullmatch(text):
        raise BadNumber(f"a spreadsheet has rounded the number; {_FORMAT_AS_TEXT}")
    if text.startswith("-") and text[1:].isdigit():
        raise BadNumber(f"a spreadsheet has taken the number for a sum; {_FORMAT_AS_TEXT}")
    if not _NUMBER.fullmatch(text):  # phonenumbers would find one in "never ring 202 555 0123"
        raise BadNumber("the cell must hold one phone number, with no words or extension")
    is_international = "+" in text
    if not is_international and region is None:
        raise BadNumber("the number has no + and country code; give --region, such as US")
    try:
        number = phonenumbers.parse(text, region)
    except NumberParseException:
        raise BadNumber("this is not a phone number") from None
    if is_international:  # its length only, since ranges are allotted faster than we are updated
        if phonenumbers.is_possible_number_with_reason(number) != ValidationResult.IS_POSSIBLE:
            raise BadNumber("the number has too few or too many digits for its country")
    elif not phonenumbers.is_valid_number(number):  # it may be a foreign one that has lost its +
        raise BadNumber(
            f"this is not a number in {region}; write it with + and its country code, "
            "or give --region"
        )
    e164 = phonenumbers.format_number(number, PhoneNumberFormat.E164)
    if e164 != f"+{text}" and _may_have_lost_its_plus(text, number):
        raise BadNumber(f"it is a number both in {region} and abroad; write it with its +")
    return e164


def _may_have_lost_its_plus(text: str, national: PhoneNumber) -> bool:
    """Where numbers vary in length, as in Germany, a foreign one can pass for a landline."""
    if not re.fullmatch("[1-9][0-9]{10,}", text):
        return False
    if phonenumbers.number_type(national) == PhoneNumberType.MOBILE:
        return False
    try:
        return phonenumbers.is_valid_number(phonenumbers.parse(f"+{text}"))
    except NumberParseException:
        return False


def _unwrapped(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell).translate(_DIRECTION_MARKS).strip()
    wrapped = _WRAPPED.fullmatch(text)
    return (wrapped[1] or wrapped[2] or "").strip() if wrapped else text
