"""The UDP ports on which calls take their media."""

import contextlib
import errno
import secrets
import socket

from bridge.sip.network import udp_socket

_EXPEDITED = 0xB8  # the DSCP class for voice
_DSCP_OPTIONS = {
    socket.AF_INET: (socket.IPPROTO_IP, socket.IP_TOS),
    socket.AF_INET6: (socket.IPPROTO_IPV6, socket.IPV6_TCLASS),
}


class MediaPorts:
    """Goes round the range, so that a call's last packets do not land in the next call."""

    def __init__(self) -> None:
        self._turn = secrets.randbits(16)

    def open(self, host: str, first: int, last: int) -> socket.socket:
        """Raises `OSError`."""
        ports = range(first + first % 2, last + 1, 2)  # peers send RTCP to the odd port above
        for _ in ports:
            self._turn += 1
            try:
                opened = udp_socket(host, ports[self._turn % len(ports)])
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                with contextlib.suppress(OSError):
                    opened.setsockopt(*_DSCP_OPTIONS[opened.family], _EXPEDITED)
                return opened
        raise OSError(errno.EADDRINUSE, "every port in sip.media_ports is in use")
