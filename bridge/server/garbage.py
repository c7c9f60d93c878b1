"""Decides when Python looks for garbage, as a full look stalls every call.

It takes about 0.15 ms for each live call. By Python's own rule it comes whenever the heap has grown
by a quarter, so again and again while calls arrive; yet only calls that have ended leave garbage.
"""

import asyncio
import gc

from bridge.call.call import Call
from bridge.call.events import CallClosed, CallEvent, CallStarted

_BACKSTOP = 1000  # young collections before a full one, where Python's default is 10


class GarbageTimer:
    def __init__(self) -> None:
        self._live = self._closed = 0
        gc.collect()
        gc.freeze()  # what start-up made is never looked at again
        gc.set_threshold(*gc.get_threshold()[:2], _BACKSTOP)

    def observe(self, call: Call, event: CallEvent) -> None:
        if type(event) is CallStarted:
            self._live += 1
        elif type(event) is CallClosed:
            self._live, self._closed = self._live - 1, self._closed + 1
            if self._closed > self._live:  # so the garbage never outweighs the live calls
                self._closed = 0
                asyncio.get_running_loop().call_soon(gc.collect)
