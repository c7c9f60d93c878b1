"""Ordinary calls, to some of which operators listen."""

import picows

from . import compare
from .bridge import OPERATOR
from .sockets import Socket


class Operator(Socket):
    def __init__(self, score):
        self.score = score

    def on_json(self, message):
        pass

    def on_binary(self, audio):
        self.score.counts["ms_overheard"] += len(audio) / 8


async def measure(options, heard_calls, listeners_each):
    operators = []

    async def listen_in(bridge, score):
        for call_id in (await bridge.live_call_ids(heard_calls)) * listeners_each:
            url = f"ws://127.0.0.1:{bridge.port}/api/calls/{call_id}/listen"
            _, joined = await picows.ws_connect(
                lambda: Operator(score), url, extra_headers=OPERATOR
            )
            operators.append(joined)

    figures = await compare.measure("ours", options, listen_in)
    if operators:
        heard_s = operators[0].score.counts["ms_overheard"] / 1000 / len(operators)
        figures["listener_audio_delivered"] = round(heard_s / options.seconds, 2)
    return figures
