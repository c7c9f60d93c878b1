"""SIP calls that are transferred through the bridge, which then stays between the two people."""

import asyncio
import struct
import time
from collections import deque

from bridge.testing.sides.sip import SipMessage

from .bridge import OPERATOR, OURS, Bridge
from .compare import start
from .crowd import Greeter
from .paced import Sip
from .phone import Clock, Phone, Score
from .sound import MULAW, tone

STAMP = struct.Struct("4sd")


class Stamped(Sip):
    """Each frame says when it was sent, since the bridge passes µ-law on unchanged."""

    is_joined = False

    def send_frame(self, frame):
        super().send_frame(STAMP.pack(b"sent", time.time()) + frame[STAMP.size :])

    def on_packet(self, packet, arrived_at):
        label, sent_at = STAMP.unpack_from(packet, 12)
        if label == b"sent":
            self.is_joined = True
            self.phone.score.delays["relay"].append((arrived_at - sent_at) * 1e3)


class Person(Phone):
    def __init__(self, number, score):
        super().__init__(number, Stamped)
        self.score = score

    def tick(self):
        self.score.counts["frames"] += 1
        self.line.send_frame(tone(MULAW, 20, 0))


class Desk(asyncio.DatagramProtocol):
    """A trunk at which one more person picks up each call."""

    def __init__(self, bridge, clock, people):
        self.bridge, self.clock, self.waiting, self.answers = bridge, clock, deque(people), {}

    def connection_made(self, transport):
        self.socket, self.address = transport, transport.get_extra_info("sockname")

    def datagram_received(self, data, source):
        if (invite := SipMessage(data)).first_line.startswith("INVITE"):
            if (call_id := invite.headers["Call-ID"]) not in self.answers:
                self.answers[call_id] = self.pick_up(self.waiting.popleft(), invite, source)
            self.socket.sendto(self.answers[call_id], source)

    def pick_up(self, person, invite, source):
        person.line.open_port(self.bridge, self.address, source)
        person.line.start_media(self.bridge, invite)
        self.clock.add(person)
        ours = SipMessage(person.line.side.invite())
        lines = [f"{name}: {invite.headers[name]}" for name in ("Via", "From", "Call-ID", "CSeq")]
        lines += [f"{x}: {ours.headers[x]}" for x in ("Contact", "Content-Type", "Content-Length")]
        lines += [f"To: {invite.headers['To']};tag=1"]
        return "\r\n".join(["SIP/2.0 200 OK", *lines, "", ours.body]).encode()


async def measure(options):
    score, count = Score(), options.calls
    people, clock = [Person(number, score) for number in range(2 * count)], Clock(score)
    async with Bridge.surroundings(lambda _: Greeter(lambda _: None)) as bridge:
        desk = Desk(bridge, clock, people[count:])
        loop = asyncio.get_running_loop()
        await loop.create_datagram_endpoint(lambda: desk, local_addr=("127.0.0.1", 0))
        bridge.stack.callback(desk.socket.close)
        tables = {"sip": {"trunk": {"host": "127.0.0.1", "port": desk.address[1]}}}
        tables["agents"] = {"default": {"transfers": {"desk": {"to": "+15555550103"}}}}
        await start(bridge, OURS, "sip", "openai", changes=[tables, *options.set])
        bridge.stack.callback(asyncio.create_task(clock.run()).cancel)
        for caller in people[:count]:
            if not await caller.line.dial(bridge):
                bridge.give_up("a call was refused")
            clock.add(caller)
        for call_id in await bridge.live_call_ids(count):
            path = f"/api/calls/{call_id}/transfer"
            await bridge.post(path, json={"destination": "desk"}, headers=OPERATOR)
        for _ in range(150):
            await asyncio.sleep(0.1)
            if all(person.line.is_joined for person in people):
                break
        else:
            bridge.give_up("a call was not put through")
        await asyncio.sleep(1)  # until the ended calls' records are written
        cpu_ms = await bridge.cpu_ms_per_s(score, options.seconds)
        return {
            "calls": count,
            "cpu_ms_per_call_second": round(cpu_ms / count, 2),
            "relay_ms_p50": score.percentile("relay", 0.5),
            "relay_ms_p99": score.percentile("relay", 0.99),
            "caller_audio_delivered": round(len(score.delays["relay"]) / score.counts["frames"], 3),
            "rig_lag_ms_p99": score.percentile("rig_lag", 0.99),
        }
