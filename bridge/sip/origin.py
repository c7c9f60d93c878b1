"""What an INVITE says of its call: who is calling, what they dialled, and by which way."""

from bridge.settings import plain_number
from bridge.sip.message import Message, host_of, split_address, user_of
from bridge.sip.settings import SipSettings
from bridge.wire.resolver import is_literal


def is_number(user: str) -> bool:
    return user.removeprefix("+").isdigit()


def dialled_number(invite: Message, settings: SipSettings) -> str:
    dialled, trunk = user_of(invite.uri), settings.trunk
    registered_as = trunk and trunk.username and plain_number(trunk.username)
    return invite.user("to") if dialled in ("", registered_as) else dialled


def caller_number(invite: Message, settings: SipSettings) -> str:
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
    if invite.header("x-twilio-callsid"):  # it refuses its own address, and From may hide its name
        return None
    host = host_of(split_address(invite.header("from"))[0])[0]
    is_gateway = settings.allows(invite.peer.host) and invite.user("from").startswith("+")
    if is_gateway and "." in host and not is_literal(host):
        return host
    peer = invite.peer
    return (peer if peer.transport == "udp" else peer.listening_at(invite.via)).uri_host
