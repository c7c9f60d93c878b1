"""What the fakes share that open a stream unannounced and have no REST API."""

import uuid

import aiohttp

from tests.fakes.carrier import FakeCarrier, FakePhone, basic
from tests.support import until

USERNAME, PASSWORD = "pbx", "made-up-password"


class DirectPhone(FakePhone):
    """With the dialplan of docs/carriers.md."""

    def __init__(self, carrier):
        super().__init__(carrier)
        self.id = str(uuid.uuid4())
        carrier.phones.append(self)

    async def open(self):
        """Returns whether the bridge took the stream."""
        raise NotImplementedError

    async def open_socket(self, query="", **options):
        url = f"{self.carrier.local_url}/{self.carrier.name}/stream{query}"
        try:
            self.socket = await self.carrier.http.ws_connect(
                url, headers=self.carrier.login(), **options
            )
        except aiohttp.WSServerHandshakeError as error:
            self.carrier.refusal = error.status
            return False
        return True

    async def was_taken(self):
        """For a stream that is refused only by being closed."""
        calls, known = self.carrier.calls, set(self.carrier.calls)
        await until(lambda: calls.keys() - known or not self.streaming)
        return self.streaming

    async def hang_up(self):
        self.streaming = False
        await self.socket.close()

    async def on_stream_closed(self):
        status, _ = await self.ask()
        self.hung_up_by_bridge = status != 200

    async def get(self, path):
        url, headers = f"{self.carrier.local_url}/{self.carrier.name}/{path}", self.carrier.login()
        try:
            async with self.carrier.http.get(url, headers=headers, allow_redirects=False) as answer:
                return answer.status, await answer.text()
        except aiohttp.ClientError:  # the bridge has stopped
            return 0, ""

    async def ask(self):
        """An HTTP status, and the destination if that is 200."""
        status, text = await self.get(f"transfer/{self.id}")
        to, _, self.caller_id, *_ = f"{text}||".split("|")
        return status if text else 204, to

    async def transfer_target(self):
        await until(lambda: not self.streaming)
        return (await self.ask())[1]

    async def pick_up_transfer(self):
        await self.get(f"transfer/{self.id}?status=ANSWER")

    async def refuse_transfer(self):
        await self.get(f"transfer/{self.id}?status=BUSY")
        await self.open()


class DirectCarrier(FakeCarrier):
    has_rest = False

    def tables(self):
        return {"carriers": {self.name: {"username": USERNAME, "password": PASSWORD}}}

    def point_at(self, service, public_url):
        super().point_at(service, public_url)
        self.calls = service.switchboard.calls

    def login(self):
        return {"Authorization": basic(USERNAME, self.secret(PASSWORD))}
