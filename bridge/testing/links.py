"""The link for each kind of line."""

from collections.abc import Callable
from functools import partial

import aiohttp

from bridge.testing.audiosocket import AudioSocketLink
from bridge.testing.link import Earpiece, Link, Target
from bridge.testing.sides import SIDES, side_class
from bridge.testing.sip_link import SipLink
from bridge.testing.socket_link import SocketLink


def link_class(carrier: str) -> Callable[[Target, aiohttp.ClientSession, Earpiece], Link]:
    if carrier in SIDES:
        return partial(SocketLink, side_class(carrier))
    return {"audiosocket": AudioSocketLink, "sip": SipLink}[carrier]
