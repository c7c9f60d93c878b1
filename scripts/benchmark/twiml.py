"""A phone leg at Twilio, which runs TwiML verb by verb and outlives its streams."""

import asyncio
import contextlib
import uuid
from datetime import UTC, datetime
from time import perf_counter as now
from urllib.parse import urljoin, urlsplit
from xml.etree import ElementTree

import aiohttp
import picows

from .twilio import ACCOUNT, DIALLED, PUBLIC_URL, Twilio, signed

WEBHOOK_TIMEOUT = aiohttp.ClientTimeout(15)
_ENDS = {"Hangup": "hung up by TwiML", "Reject": "refused", "Dial": "sent to a person"}


class Stream(Twilio):
    """One socket of a leg."""

    def __init__(self, phone):
        super().__init__(phone)
        self.closed, self.was_closed_cleanly = asyncio.Event(), False

    def on_ws_frame(self, transport, frame):
        self.was_closed_cleanly |= frame.msg_type == picows.WSMsgType.CLOSE
        super().on_ws_frame(transport, frame)

    def on_ws_disconnected(self, transport):
        super().on_ws_disconnected(transport)
        self.closed.set()


class Leg:
    """When a stream ends or cannot be opened, the next verb runs, and after the last the call ends.

    So does it when a webhook fails. Twilio repeats one only if it could not connect, and the
    balancer is always up. `ending` says how it ended.
    """

    def __init__(self, phone, fleet):
        self.phone, self.fleet = phone, fleet
        self.call_id, self.ending = phone.line.call_id, None
        self.sid = f"CA{self.call_id}"
        self._ended, self._reports = asyncio.Event(), []

    @property
    def is_over(self):
        return self.ending is not None

    def end(self, ending):
        if not self.is_over:
            self.ending, self.ended_at = ending, now()
        self._ended.set()

    async def run(self):
        verbs = asyncio.create_task(self._run_verbs())
        verbs.add_done_callback(lambda _: self._ended.set())
        await self._ended.wait()
        verbs.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await verbs
        await asyncio.gather(*self._reports)

    async def _run_verbs(self):
        url = f"{PUBLIC_URL}/twilio/voice"
        verbs = await self._fetch(url, "ringing")
        while verbs and not self.is_over:
            verb = verbs.pop(0)
            if verb.tag == "Connect":
                await self._stream(verb.find("Stream"))
            elif verb.tag == "Redirect":
                url = urljoin(url, verb.text)
                verbs = await self._fetch(url, "in-progress")
            elif verb.tag == "Pause":
                await asyncio.sleep(int(verb.get("length", 1)))
            else:
                self.end(_ENDS[verb.tag])
        self.end("out of verbs")

    async def _fetch(self, url, status):
        form = {"From": self.phone.line.caller, "To": DIALLED, "Direction": "inbound"}
        try:
            return list(
                ElementTree.fromstring(await self._post(url, form | {"CallStatus": status}))
            )
        except (aiohttp.ClientError, TimeoutError, ElementTree.ParseError) as error:
            self.end(f"webhook failed: {getattr(error, 'status', type(error).__name__)}")
            return []

    async def _post(self, url, form):
        form = form | {"AccountSid": ACCOUNT, "CallSid": self.sid}
        options = {"data": form, "headers": signed(url, form), "timeout": WEBHOOK_TIMEOUT}
        async with self.fleet.http.post(self._local(url), **options) as response:
            response.raise_for_status()
            return await response.read()

    def _local(self, url):
        parts = urlsplit(url)
        scheme = parts.scheme if self.fleet.has_tls else parts.scheme[:-1]
        return parts._replace(scheme=scheme, netloc=self.fleet.address).geturl()

    async def _stream(self, noun):
        line, url = Stream(self.phone), noun.get("url")
        line.call_id, line.stream, line.sid = self.call_id, noun, f"MZ{uuid.uuid4().hex}"
        options = {"extra_headers": signed(url, {})}
        options |= {"ssl_context": self.fleet.tls} if self.fleet.has_tls else {}
        try:
            await picows.ws_connect(lambda: line, self._local(url), **options)
        except picows.WSError, OSError:
            self._report(line, "stream-error", StreamError="Stream - WebSocket - Handshake Error")
            self.phone.on_stream_ended(line)
            return
        self.phone.line = line
        line.start(line.sid)
        self._report(line, "stream-started")
        self.phone.on_stream_started()
        try:
            await line.closed.wait()
        finally:
            if line.open:  # the call is over
                line.hang_up()
                line.socket.send_close(picows.WSCloseCode.OK)
                line.socket.disconnect()
            elif not line.was_closed_cleanly:
                self._report(line, "stream-error", StreamError="Stream - WebSocket - Close Error")
            self._report(line, "stream-stopped")
        self.phone.on_stream_ended(line)

    def _report(self, line, event, **fields):
        """A status callback is sent once, and nothing waits for it."""
        fields |= {"StreamEvent": event, "StreamSid": line.sid, "StreamName": line.sid}
        fields["Timestamp"] = datetime.now(UTC).isoformat()

        async def post(url):
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                await self._post(url, fields)

        if url := line.stream.get("statusCallback"):
            self._reports.append(asyncio.create_task(post(url)))
