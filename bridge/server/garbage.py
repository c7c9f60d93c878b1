"""Decides when Python looks for garbage, as a full look stalls every call.

It takes about 0.15 ms for each live call. By Python's own rule it comes whenever the heap has grown
by a quarter, so again and again while calls arrive. Yet an ended call is freed without one, unless
something like an exception's traceback has tied it into a cycle.
"""

import asyncio
import gc
import weakref

from bridge.call.call import Call
from bridge.call.events import CallClosed, CallEvent, CallStarted

_BACKSTOP = 1000  # young collections before a full one, where Python's default is 10
_TOLERATED_CALLS = 100  # some are only waiting for their record to be written


class GarbageTimer:
    def __init__(self) -> None:
        self._live = 0
        self._unfreed: weakref.WeakSet[Call] = weakref.WeakSet()
        gc.collect()
        gc.freeze()  # what start-up made is never looked at again
        gc.set_threshold(*gc.get_threshold()[:2], _BACKSTOP)

    def observe(self, call: Call, event: CallEvent) -> None:
        """Look when it delays nobody, or when ended calls take more memory than live ones."""
        if type(event) is CallStarted:
            self._live += 1
        elif type(event) is CallClosed:
            self._live -= 1
            self._unfreed.add(call)
            if not self._live or len(self._unfreed) > max(self._live, _TOLERATED_CALLS):
                self._unfreed.clear()
                asyncio.get_running_loop().call_soon(gc.collect)
