"""The clinic's booking backend, and an example of how to receive tool calls and hooks.

It keeps its diary in memory. Like the bridge, it takes BOOKING_SECRET from the environment or .env.
"""

import base64
import hmac
import os
import time

from aiohttp import web
from dotenv import load_dotenv

SLOTS = ("09:00", "10:00", "11:00", "14:00", "15:00")


def is_from_the_bridge(secret, headers, body):
    """A Standard Webhooks library does the same, given a secret that starts with whsec_."""
    sent_at = headers.get("webhook-timestamp", "")
    if not sent_at.isdecimal() or abs(time.time() - int(sent_at)) > 300:
        return False
    signed = f"{headers.get('webhook-id')}.{sent_at}.".encode() + body
    expected = b"v1," + base64.b64encode(hmac.digest(secret.encode(), signed, "sha256"))
    return hmac.compare_digest(expected, headers.get("webhook-signature", "").encode())


class Diary:
    def __init__(self, secret):
        self.secret = secret
        self.bookings = {}  # by site, day and time

    async def handle(self, request):
        if not is_from_the_bridge(self.secret, request.headers, await request.read()):
            return web.Response(status=401)
        event = await request.json()
        if event["type"] == "call.start":
            return web.json_response({"params": self.known_of(event["call"]["from"])})

        arguments = event["arguments"]  # the model's, already checked against the schema
        where = (arguments["site"], arguments["day"])
        free = [slot for slot in SLOTS if (*where, slot) not in self.bookings]
        if event["tool"] == "free_slots":
            return web.json_response({"free": free})

        slot, key = (*where, arguments["time"]), request.headers["Idempotency-Key"]
        if arguments["time"] in free:
            phone = event["call"]["from"]  # from the bridge, not from the model
            self.bookings[slot] = {"name": arguments["name"], "phone": phone, "key": key}
        if self.bookings.get(slot, {}).get("key") != key:  # a retry finds its own booking
            return web.Response(status=409, text=f"That time is not free. These are: {free}")
        return web.json_response({"booked": True})

    def known_of(self, phone):
        """Only a first name, since caller ID can be forged."""
        names = [each["name"] for each in self.bookings.values() if each["phone"] == phone]
        return {"name": names[-1].partition(" ")[0]} if names else {}


if __name__ == "__main__":
    load_dotenv()
    app = web.Application()
    app.router.add_post("/bridge", Diary(os.environ["BOOKING_SECRET"]).handle)
    web.run_app(app, host="127.0.0.1", port=8090)
