"""Name look-ups: one at a time for each host, shared by all who ask, and cached.

Each runs in a thread of its own. The event loop's resolver has two threads for the whole process,
so one slow name there holds up every other.
"""

import asyncio
import socket
import threading
import time
from concurrent.futures import Future
from ipaddress import ip_address

from cachetools import LRUCache

FRESH_S = 10  # the system's resolver does not give a record's lifetime
STALE_AFTER_WAIT_S = 1
MAX_STALE_S = 3600
_MAX_LOOK_UPS = 64


class _Host:
    """What is known of one name. Only its look-up's thread writes the answer."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._answer: tuple[list[str], float] = ([], 0)  # addresses, and when they were found
        self._look_up: Future[list[str] | OSError] | None = None

    def cached(self, max_age_s: float) -> list[str]:
        addresses, found_at = self._answer
        return addresses if time.monotonic() - found_at < max_age_s else []

    def look_up(self) -> asyncio.Future[list[str] | OSError]:
        """Join the look-up that is running, or start one."""
        if self._look_up is None or self._look_up.done():
            if not _free_threads.acquire(blocking=False):
                raise OSError(f"{_MAX_LOOK_UPS} name look-ups are unanswered already")
            look_up: Future[list[str] | OSError] = Future()
            look_up.set_running_or_notify_cancel()  # so that no one waiter can cancel it
            threading.Thread(target=self._run, args=[look_up], name="resolver", daemon=True).start()
            self._look_up = look_up
        return asyncio.wrap_future(self._look_up)

    def _run(self, look_up: Future[list[str] | OSError]) -> None:
        try:
            found = socket.getaddrinfo(self._name, None, type=socket.SOCK_STREAM)
        except OSError as error:
            if error.errno == socket.EAI_NONAME:
                self._answer = ([], 0)
            look_up.set_result(error.with_traceback(None))
        except ValueError:
            look_up.set_result(OSError(socket.EAI_NONAME, "not a host name"))
        else:
            addresses = [str(address[0]) for *_, address in found]
            self._answer = (addresses, time.monotonic())
            look_up.set_result(addresses)
        finally:
            _free_threads.release()


_hosts: LRUCache[str, _Host] = LRUCache(1024)
_free_threads = threading.Semaphore(_MAX_LOOK_UPS)


def is_literal(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return False
    return True


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


async def resolve(name: str) -> list[str]:
    """The host's IP addresses, best first. Raises `OSError`; the caller sets the deadline.

    While the name server is slow or failing, the last answer stands in.
    """
    if is_literal(name):
        return [name]
    host = _hosts.setdefault(name.lower(), _Host(name))
    if addresses := host.cached(FRESH_S):
        return addresses
    look_up = host.look_up()
    try:
        await asyncio.wait([look_up], timeout=STALE_AFTER_WAIT_S)
        if addresses := host.cached(MAX_STALE_S):
            return addresses
        outcome = await look_up
    finally:
        look_up.cancel()
    if isinstance(outcome, OSError):
        # A copy: the cached error's traceback would keep each waiter's call alive.
        raise type(outcome)(*outcome.args)
    return outcome
