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

# Python's own first threshold is 2,000 new objects, which each write of the records would pass.
# The last is a backstop: a full look after 20 million.
_THRESHOLDS = (10_000, 1, 1000)
_TOLERATED_CALLS = 100  # some are only waiting for their record to be written


class GarbageTimer:
    def __init__(self) -> None:
        self._live = 0
        self._unfreed: weakref.WeakSet[Call] = weakref.WeakSet()
        gc.collect()
        gc.freeze()  # what start-up made is never looked at again
        gc.set_threshold(*_THRESHOLDS)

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
