"""What an INVITE says of its call: who is calling, what they dialled, and by which way."""

import re

from bridge.carriers.base.origin import with_origin
from bridge.legs.facts import CallFacts
from bridge.settings import plain_number
from bridge.sip.message import Message, host_of, split_address, user_of
from bridge.sip.settings import SipSettings
from bridge.wire.resolver import is_literal

_VERSTAT = re.compile(r";verstat=([\w-]+)", re.ASCII | re.IGNORECASE)


def is_number(user: str) -> bool:
    return user.removeprefix("+").isdigit()


def facts_of(invite: Message, settings: SipSettings, carrier: str, call_id: str) -> CallFacts:
    dialled = _dialled_number(invite, settings)
    return with_origin(
        CallFacts(carrier, call_id, _caller_number(invite, settings), dialled),
        settings.headers,
        ((name, value) for name in settings.headers for value in invite.values(name)),
        _first_dialled(invite, dialled),
        _verdict(invite) if settings.allows(invite.peer.host) else None,
    )


def _first_dialled(invite: Message, dialled: str) -> str | None:
    """Diversion lists the latest first (RFC 5806), and History-Info the earliest (RFC 7044)."""
    entries = [*reversed(invite.addresses("diversion")), *invite.addresses("history-info")]
    # Twilio names the dialled number itself as a diversion.
    return next((user for user in map(user_of, entries) if user not in ("", dialled)), None)


def _verdict(invite: Message) -> str | None:
    uris = [*invite.addresses("p-asserted-identity"), *invite.addresses("from")]
    found = _VERSTAT.search(" ".join(uris))
    return invite.header("x-twilio-verstat") or (found[1] if found else None)


def _dialled_number(invite: Message, settings: SipSettings) -> str:
    dialled, trunk = user_of(invite.uri), settings.trunk
    registered_as = trunk and trunk.username and plain_number(trunk.username)
    return invite.user("to") if dialled in ("", registered_as) else dialled


def _caller_number(invite: Message, settings: SipSettings) -> str:
    """A PBX may put its account in From, and the number in an assertion (RFC 3325)."""
    sender, privacy = invite.user("from"), invite.header("privacy").lower()
    believed = settings.allows(invite.peer.host) and privacy in ("", "none")
    if believed and not is_number(sender):
        return invite.user("p-asserted-identity") or sender
    return sender


def number_domain(invite: Message, settings: SipSettings) -> str | None:
    """The host at which this peer takes phone numbers, or None if it wants `tel:`."""
    if settings.trunk:
        return settings.trunk.uri_host
    if invite.header("x-twilio-callsid"):  # Twilio refuses its own host, and From may not name it
        return None
    host = host_of(split_address(invite.header("from"))[0])[0]
    is_gateway = settings.allows(invite.peer.host) and invite.user("from").startswith("+")
    if is_gateway and "." in host and not is_literal(host):
        return host
    peer = invite.peer
    return (peer if peer.transport == "udp" else peer.listening_at(invite.via)).uri_host
