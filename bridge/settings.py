"""The pieces from which each part declares its settings."""

import contextlib
import difflib
import io
import ipaddress
import os
import re
import shlex
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self, get_args
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    SecretStr,
    ValidationInfo,
    model_validator,
)

# Between double quotes, TOML reads the \n of "sounds\notice.wav" as a line break.
_SLASHES = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})
_NOT_TEXT = {  # by how such a file starts
    b"{\\rtf": "Rich Text (RTF)",
    b"%PDF-": "a PDF",
    b"PK\x03\x04": "a Word or other office document",
    b"\xd0\xcf\x11\xe0": "a Word or other office document",
}
_FIXED_OFFSET = r"(?i)(Etc/)?([EMH]ST|Greenwich|GMT.*|UTC[-+].*)"
_PLACES = {  # by a pattern for the abbreviations that people type for them
    "E[SD]?T": '"America/New_York"',
    "C[SD]?T": '"America/Chicago" or "Asia/Shanghai"',
    "M[SD]?T": '"America/Denver" or "America/Phoenix"',
    "P[SD]?T": '"America/Los_Angeles"',
    "HST": '"Pacific/Honolulu"',
    "BST|(Etc/)?(GMT[-+]?0?|Greenwich)": '"Europe/London", or "UTC" for no summer time',
    "CEST": '"Europe/Paris"',
    "IST": '"Asia/Kolkata", "Europe/Dublin" or "Asia/Jerusalem"',
    "AE[SD]T": '"Australia/Sydney" or "Australia/Brisbane"',
}


class Table(BaseModel):
    """One table of the config file. An unknown key is a mistake, never ignored."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    def is_set(self, key: str) -> bool:
        """Whether the user wrote this key, as opposed to taking its default."""
        return key in self.model_fields_set

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _holds_only_its_keys(cls, table: Any) -> Any:
        if isinstance(table, cls):
            return table
        known = cls.known_keys()
        if not isinstance(table, dict):
            raise ValueError(f"must be a table, with keys such as {', '.join(known[:3])}")
        for key, value in table.items():
            if key not in known:
                kind = WrongKey if _likely_meant(key, known) else UnknownKey
                raise kind(key, f"is not a setting here; {suggestion(key, known)}")
            field = cls.model_fields.get(key)
            if isinstance(value, bool) and field and _is_number(field.annotation):
                raise WrongKey(key, "must be a number, not true or false")
        return table


class Remote(Table):
    """A table whose `url`, if it has one, is sent callers' words or details."""

    allow_plaintext: bool = False

    def require_encryption(self, key: str) -> None:
        url = getattr(self, key, None)
        if url and is_plaintext(url) and not self.allow_plaintext:
            secure = f"{urlsplit(url).scheme}s://"
            raise WrongKey(key, f"is not encrypted; use {secure}, or set allow_plaintext = true")

    @model_validator(mode="after")
    def _url_is_encrypted(self) -> Self:
        self.require_encryption("url")
        return self


def _is_number(annotation: object) -> bool:
    return annotation in (int, float) or any(map(_is_number, get_args(annotation)))


class WrongKey(ValueError):
    """Lets a check of a whole table blame one key, given as a path from that table."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class UnknownKey(WrongKey):
    """Like none of this table's keys, so it may be another table's."""


@contextlib.contextmanager
def blaming(key: str, lead_in: str = "") -> Iterator[None]:
    """Report a `ValueError` from the block as a mistake in that key."""
    try:
        yield
    except ValueError as error:
        raise WrongKey(key, f"{lead_in}{error}") from None


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    if meant := _likely_meant(word, choices):
        return f'did you mean "{meant}"?'
    return f"there are: {', '.join(choices)}" if choices else "there are none"


def _likely_meant(word: str, choices: list[str]) -> str | None:
    close = difflib.get_close_matches(word.lower(), choices, 1, cutoff=0.75)
    longer = (choice for choice in choices if choice.endswith(f"_{word}"))
    return close[0] if close else next(longer, None)


def variable(name: str, info: ValidationInfo) -> str | None:
    """From the environment or `.env`, as the config that is being read sees them."""
    value: str | None = (info.context or {}).get("environment", {}).get(name)
    return value or None


def beside_config(name: str | Path, info: ValidationInfo) -> Path:
    """A file that should exist, as the config that is being read means its name."""
    path = _config_path(name, info)
    refuse_misnamed(path)
    return path


def _config_path(name: str | Path, info: ValidationInfo) -> Path:
    folder = Path((info.context or {}).get("folder", "."))
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises on an unknown user)
    typed = str(name).strip()
    with_slashes = typed.translate(_SLASHES)
    if with_slashes != typed and not os.access(path, os.F_OK):
        raise ValueError(f'has a backslash, which separates no folders; write "{with_slashes}"')
    return path


def refuse_misnamed(path: Path) -> None:
    if found := lookalike(path):
        raise ValueError(f"cannot find {path}, but there is {found}; make the names the same")


def lookalike(path: Path) -> Path | None:
    """If the file is missing, the one that Windows or macOS would show or open under its name."""
    if os.access(path, os.F_OK) or path == path.parent:
        return None
    name, folder = _folded(path.name), lookalike(path.parent) or path.parent
    names = {name + hidden for hidden in ("", ".txt", ".rtf", ".wav", _folded(path.suffix))}
    try:
        found = (each for each in sorted(folder.iterdir()) if _folded(each.name) in names)
        return next((each for each in found if each != path), None)
    except OSError:
        return None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def read_text(path: Path) -> str:
    """Raises a `ValueError` that names the file."""
    refuse_misnamed(path)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    for start, kind in _NOT_TEXT.items():
        if content.startswith(start):
            raise ValueError(f"{path} is {kind}; save it again as plain text, in UTF-8")
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in content:  # UTF-16 can pass for UTF-8
            return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    raise ValueError(f"{path} is not UTF-8 text; save it again as UTF-8")


def needs_extra(extra: str) -> str:
    """How to install an optional extra. By path, because the project is not on PyPI."""
    root = Path(__file__).parents[1]
    is_checkout = (root / "pyproject.toml").is_file()
    what = ["-e", f"{root}[{extra}]"] if is_checkout else [f"/path/to/callbridge[{extra}]"]
    return f"needs its extra; run: {shlex.join([sys.executable, '-m', 'pip', 'install', *what])}"


def import_extra(module: str, extra: str) -> None:
    """Import it with the config, so that no call pays for that. Raises `ValueError` if missing."""
    try:
        import_module(module)
    except ImportError:
        raise ValueError(needs_extra(extra)) from None


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def is_plaintext(url: str) -> bool:
    """Whether what is sent there would leave this machine unencrypted."""
    parts = urlsplit(url)
    return parts.scheme in ("http", "ws") and not is_loopback(parts.hostname)


def shaped(pattern: str, advice: str) -> AfterValidator:
    """Text of a certain form. Users are shown the advice, not the pattern."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _secret(value: SecretStr) -> SecretStr:
    text = value.get_secret_value().strip()
    if not text:
        raise ValueError("is empty; give it a value")
    if not (text.isascii() and text.isprintable()):
        raise ValueError("holds a line break or a character that is not ASCII; paste it again")
    if re.fullmatch(r"\$[{(].*[)}]", text):  # anyone could guess it
        raise ValueError("is a variable or a command, which .env does not expand; give the value")
    return SecretStr(text)


def _url(*schemes: str) -> AfterValidator:
    def check(text: str) -> str:
        text = text.strip()
        parts = urlsplit(text)
        if parts.scheme not in schemes or not parts.hostname or re.search(r"\s", text):
            raise ValueError(f"must be a URL that starts with {schemes[0]}://")
        if parts.port == 0:  # reading it also refuses a port that is no number
            raise ValueError("has port 0; give the real port")
        return parts.scheme + text[len(parts.scheme) :]  # in lower case

    return AfterValidator(check)


def _base_url(text: str) -> str:
    if "?" in text or "#" in text:
        raise ValueError("must have no ? or # part")
    return text.rstrip("/")


def plain_number(text: str) -> str:
    """A phone number without the spaces, dashes and brackets that people type."""
    compact = re.sub(r"[\s().\-\u2010-\u2015\u202a-\u202e]", "", text.replace("(0)", ""))
    return compact if re.fullmatch(r"\+?[0-9]+", compact) else text.strip()


def _number(value: object) -> object:
    if isinstance(value, int):
        raise ValueError('put the number in quotes, such as "+12025550123"')
    return plain_number(value) if isinstance(value, str) else value


def _time_zone(name: object) -> ZoneInfo:
    if isinstance(name, ZoneInfo):
        return name
    if not isinstance(name, str):
        raise ValueError('must be a name in quotes, such as "Europe/London"')
    if re.fullmatch(_FIXED_OFFSET, name):
        raise ValueError(f"is a fixed offset, which has no summer time; use {_zone_meant(name)}")
    if name != "localtime":  # whatever the machine is set to
        with contextlib.suppress(KeyError, ValueError, OSError):
            return ZoneInfo(name)
    raise ValueError(f"is not a time zone; use {_zone_meant(name)}")


def _zone_meant(name: str) -> str:
    for abbreviations, places in _PLACES.items():
        if re.fullmatch(abbreviations, name, re.IGNORECASE):
            return places
    zones = sorted(zone for zone in available_timezones() if not re.match(_FIXED_OFFSET, zone))
    by_city = {zone.rpartition("/")[2].lower(): zone for zone in zones if "localtime" not in zone}
    city = name.rpartition("/")[2].lower().replace(" ", "_")
    close = difflib.get_close_matches(city, by_city, 1, cutoff=0.8)
    return f'"{by_city[close[0]]}"' if close else 'a place, such as "Europe/London"'


Secret = Annotated[SecretStr, AfterValidator(_secret)]
HttpUrl = Annotated[str, _url("https", "http")]
BaseUrl = Annotated[HttpUrl, AfterValidator(_base_url)]
SocketUrl = Annotated[str, _url("wss", "ws")]
PhoneNumber = Annotated[str, Field(min_length=1), BeforeValidator(_number)]  # or a SIP address
Dialable = Annotated[
    PhoneNumber, shaped(r"\+?[0-9*#]+|sips?:\S+", "must be a phone number or a sip: address")
]
ConfigPath = Annotated[Path, AfterValidator(_config_path)]  # may be yet to be made
TimeZone = Annotated[ZoneInfo, PlainValidator(_time_zone)]
Seconds = Annotated[float, Field(gt=0)]
Port = Annotated[int, Field(ge=0, le=65535)]
Name = Annotated[str, shaped(r"[A-Za-z0-9_-]{1,64}", "must be 1 to 64 letters, digits, _ or -")]
