"""What is said, and what the chat server is asked. Stand-ins do the hearing and the speaking."""

import asyncio
import contextlib
import json

import aiohttp
import pytest
from aiohttp import web
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from pydantic import TypeAdapter

from bridge.audio.clips import Clip
from bridge.audio.formats import PCM_8K
from bridge.echo.responder import ResponderError, Turn
from bridge.legs import prompts
from bridge.local.remote_chat import RemoteChat
from bridge.local.responder import LocalResponder
from tests.fakes.openai import validate
from tests.support import http_server, until

KEY = "made-up-chat-key"
WAIT = object()
REQUEST = TypeAdapter(CompletionCreateParamsStreaming)


class ChatServer:
    """Streams `pieces`. At WAIT it holds the stream open until the client leaves."""

    def __init__(self, pieces):
        self.pieces, self.asked, self.was_left = pieces, [], False

    async def handle(self, request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return web.json_response({"error": {"message": "Wrong key."}}, status=401)
        assert (request.method, request.path) == ("POST", "/v1/chat/completions")
        body = await request.json()
        checked = REQUEST.validate_python(body)
        assert checked | {"messages": list(checked["messages"])} == body and body["model"] == "big"
        self.asked.append([(each["role"], each["content"]) for each in body["messages"]])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b": a comment\n\n" + chunk({"role": "assistant", "content": None}))
        for piece in self.pieces:
            if piece is WAIT:
                self.was_left = await until(lambda: request.transport is None)
                return response
            await response.write(piece if isinstance(piece, bytes) else chunk({"content": piece}))
        await response.write(chunk({}, "stop") + b"data: [DONE]\r\n\r\n")
        return response


def chunk(delta, finish_reason=None):
    event = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "big"}
    event["choices"] = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    validate(ChatCompletionChunk, event)
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


@contextlib.asynccontextmanager
async def responder_with(*pieces, key=KEY, **chat_traits):
    server = ChatServer(pieces)
    async with http_server(server.handle) as address, aiohttp.ClientSession() as http:
        server.url = f"http://{address}/v1"
        chat = RemoteChat(http, server.url, key, "big")
        vars(chat).update(chat_traits)
        yield LocalResponder(str, chat, lambda words: Clip(words.encode(), PCM_8K)), server


def user(text):
    return Turn("", "user", text)


def agent(text, is_cut=False):
    return Turn("", "assistant", text, is_cut=is_cut)


async def clauses(responder, *turns):
    said = [piece async for piece in responder.respond("Be kind.", turns)]
    assert all(words.strip() == sound.audio.decode() for words, sound in said)
    return [words for words, _ in said]


async def test_the_sdk_reads_the_fake_chat_server_as_we_do():
    async with (
        responder_with("Caf", "é ", "time") as (responder, server),
        AsyncOpenAI(api_key=KEY, base_url=server.url) as sdk,
    ):
        stream = await sdk.chat.completions.create(
            model="big", messages=[{"role": "user", "content": "Hi"}], stream=True
        )
        text = "".join([each.choices[0].delta.content or "" async for each in stream])
        assert [text] == await clauses(responder, user("Hi")) == ["Café time"]
    (role, instructions), question = server.asked[1]
    assert role == "system" and instructions.startswith("Be kind.") and question == ("user", "Hi")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Yes, we are open, until 5:30. Come!", "Yes, we are open,| until 5:30.| Come!"),
        ("Dr. Lee costs $1,200.50 at 9 a.m. sharp.", "Dr. Lee costs $1,200.50 at 9 a.m. sharp."),
        ("## Menu\n- **Tea** [[x]]\n\n---\n", "Menu| Tea x"),
        ("word " * 40, f"{'word ' * 29}word|{' word' * 10}"),
    ],
)
async def test_clauses_do_not_depend_on_how_the_text_arrives(text, expected):
    for pieces in ([text], text):
        async with responder_with(*pieces) as (responder, _):
            assert "|".join(await clauses(responder, user("Hi"))) == expected


async def test_it_speaks_before_the_text_is_complete_and_a_barge_in_stops_the_chat():
    async with responder_with("One moment. And", WAIT) as (responder, server):
        reply = responder.respond("", [user("Hi")])
        assert (await anext(reply))[0] == "One moment."
        waiting = asyncio.ensure_future(anext(reply))
        await asyncio.sleep(0)
        waiting.cancel()
        await until(lambda: server.was_left)


async def test_an_empty_event_is_only_a_keep_alive():
    async with responder_with("Yes", b"data:\n\n", ".") as (responder, _):
        assert await clauses(responder, user("Hi")) == ["Yes."]


async def test_an_endless_answer_is_cut_off():
    async with responder_with("On and on. " * 400, WAIT) as (responder, server):
        assert 1900 < len("".join(await clauses(responder, user("Hi")))) < 2200
        await until(lambda: server.was_left)


@pytest.mark.parametrize(
    ("key", "piece", "problem"),
    [
        ("wrong", "", "HTTP 401"),
        (KEY, b"data: {\n\n", "DecodeError"),
        (KEY, b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', "DecodeError"),
        (KEY, b"data: " + b"x" * 3_000_000, "failed"),
        (KEY, b'data: {"error": {"message": "private words"}}\n\n', "an error in its stream$"),
    ],
    ids=["key", "json", "bytes", "size", "error"],
)
async def test_a_chat_fault_is_named(key, piece, problem):
    async with responder_with(piece, key=key) as (responder, _):
        with pytest.raises(ResponderError, match=problem):
            await clauses(responder, user("Hi"))


SPOKEN = {
    prompts.GREET: "Hello, how can I help you?",
    prompts.greet_with('Café "A\\B" here'): 'Café "A\\B" here',
    prompts.STILL_THERE: "still there?",
    prompts.GOODBYE: "Goodbye.",
    prompts.GOODBYE_SILENT: "can't hear you",
    prompts.GOODBYE_FORCED: "ring again",
    prompts.ANNOUNCE_TRANSFER: "transferring you",
    prompts.DIGITS_FAILED: "could not press",
    prompts.transfer_failed("desk", "no_answer"): "could not put you through",
    prompts.unreachable("desk", "Closed."): "could not put you through",
    prompts.handed_over(""): "taking over",
    prompts.handed_over("A refund."): "taking over",
    prompts.recite("See you at nine."): "See you at nine.",
    prompts.in_language(prompts.STILL_THERE, "en-GB"): "still there",
    prompts.keyed("12"): "can't use the keypad",
    prompts.RECONNECTED: "lost you for a moment",
    prompts.LINE_DROPPED: "lost you for a moment",
    prompts.LOST_THREAD: "lost the thread",
    prompts.TAKE_UP_AGAIN: "I am back",
    prompts.UNANSWERED: "say it again",
    prompts.PICK_UP: "say it again",
    prompts.TRY_AGAIN: "say it again",
    prompts.ANSWER_AFTER_ALL: "say it again",
    "": "say it again",
}


async def test_every_cue_gets_a_fitting_line_without_the_chat_model():
    constants = {text for name, text in vars(prompts).items() if name.isupper()}
    constants.remove(prompts.TAKEN_OVER)  # a note, which asks for no words
    assert {text for text in constants if text.startswith("[")} <= SPOKEN.keys()
    async with responder_with(understands_keys=False) as (responder, server):
        for cue, words in SPOKEN.items():
            assert words in "".join(await clauses(responder, user("Hi"), agent("Yes?"), user(cue)))
    assert server.asked == []


@pytest.mark.parametrize(
    "cue", [prompts.PICK_UP, prompts.TRY_AGAIN, prompts.UNANSWERED, prompts.RECONNECTED, ""]
)
async def test_what_was_not_fully_answered_is_answered(cue):
    async with responder_with("At nine.") as (responder, server):
        for cut in ([], [agent("At", is_cut=True)]):
            assert await clauses(responder, user("When?"), *cut, user(cue)) == ["At nine."]
            assert server.asked[-1][1:] == [("user", "When?")]
            assert await clauses(responder, user(prompts.greet_with("Hi")), *cut, user(cue)) == [
                "Hi"
            ]


async def test_the_history_is_bounded_alternates_and_holds_no_cue():
    turns = [user("x" * 40), agent("Old."), user("So."), user("When?"), agent("Nine.")]
    turns += [user(prompts.STILL_THERE), agent("Hello?"), user(prompts.keyed("1#"))]
    async with responder_with("Fine.", history_chars=60) as (responder, server):
        await clauses(responder, *turns)
        await clauses(responder, *turns, user("y" * 99))
    assert server.asked[0][1:] == [
        ("user", "So. When?"),
        ("assistant", "Nine. Hello?"),
        ("user", "I pressed 1 hash on my phone."),
    ]
    assert server.asked[1][1:] == [("user", "y" * 60)]
