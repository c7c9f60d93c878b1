"""What `check --save-wire` keeps of a message, and what it never does."""

import base64
import json
from urllib.parse import quote

import pytest

from bridge.testing.wire_log import WireLog
from bridge.wire.websocket import Closure, Why
from tests.support import speech

KEY, HANDLE = "plain words/key", "short-handle"
AUDIO = speech()[4000:4160]
ENCODED = {
    "base64": base64.b64encode(AUDIO).decode(),
    "url-safe": base64.urlsafe_b64encode(AUDIO).decode(),
    "wrapped": base64.encodebytes(AUDIO).decode(),
    "hex": AUDIO.hex(),
    "data-url": "data:audio/basic;base64," + base64.b64encode(AUDIO).decode(),
    "numbers": list(AUDIO),
    "pairs": [[each, each] for each in AUDIO],
    "numbers-as-text": json.dumps(list(AUDIO)),
    "json-in-text": json.dumps({"audio": base64.b64encode(AUDIO).decode()}),
}


def saved(*messages, is_text=True):
    log = WireLog([KEY])
    for message in messages:
        data = message if isinstance(message, bytes) else json.dumps(message).encode()
        with log.receiving(data, is_text=is_text):
            pass
    return [line["message"] for line in log.lines()]


@pytest.mark.parametrize("is_text", [True, False])
@pytest.mark.parametrize("field", ["audio", "delta", "never_seen", "text", "content"])
@pytest.mark.parametrize("audio", ENCODED.values(), ids=ENCODED)
def test_audio_is_left_out_in_any_encoding_field_and_frame(audio, field, is_text):
    (message,) = saved({"type": "a.b", "below": [{field: audio}]}, is_text=is_text)
    left = json.dumps(message["below"][0][field]).replace("data:audio/basic;base64,", "")
    assert message["type"] == "a.b" and len(left.replace("<hidden>", "")) < 20, left


@pytest.mark.parametrize("is_text", [True, False])
@pytest.mark.parametrize("data", [AUDIO, b'OMNI{"session_id": "a"}', b'"text"', b"[" * 100_000])
def test_of_a_frame_that_is_no_json_object_only_the_size_is_kept(data, is_text):
    assert saved(data, is_text=is_text) == [None]


@pytest.mark.parametrize(
    ("secret", "message"),
    [
        (KEY, {"error": {"message": f"Incorrect key {KEY}."}}),
        (quote(KEY, safe=""), {"message": f"no such path /a?b={quote(KEY, safe='')}"}),
        (KEY, {"type": "a", KEY: 1}),
        ("hunter", {"client_secret": {"value": "hunter"}}),
        ("hunter", {"tools": [{"headers": {"X-Code": "hunter"}}]}),
        ("hunter", {"never_seen": "hunter"}),
        ("hunter", {"server_url": "https://example.com/hunter"}),
        ("hunter", {"message": "cannot reach https://example.com/hunter"}),
        ("hunter", {"message": "refused Bearer hunter"}),
        ("hunter", {"output": '{"access_token": "hunter"}'}),
        ("482913", {"resume_token": 482913}),
        ("eyJhbGci", {"message": "expired: eyJhbGciOiJIUzI1NiJ9.e30.abc"}),
        ("aB3", {"message": "expired: ek_aB3-xY7_qR9-mN2_pL5"}),
    ],
)
def test_secrets_are_left_out(secret, message):
    assert secret not in json.dumps(saved(message))


def test_a_handle_is_left_out_wherever_it_is_quoted():
    log = WireLog([])
    log.on_sent(json.dumps({"message": f"resuming {HANDLE}"}).encode(), is_text=True)
    log.on_sent(json.dumps({"newHandle": HANDLE}).encode(), is_text=True)
    log.on_closed(Closure(Why.CLOSED, 1007, f"Invalid {HANDLE}."))
    assert [line["message"] for line in log.lines()] == [
        {"message": "resuming <id 0>"},
        {"newHandle": "<id 0>"},
        {"why": "closed", "code": 1007, "reason": "Invalid <id 0>."},
    ]


def test_what_a_bug_report_needs_is_kept():
    error = {"code": "conversation_already_has_active_response", "message": "Try again in 6s."}
    usage = {"promptTokensDetails": [{"modality": "AUDIO", "tokenCount": 20}], "input_tokens": 5}
    message = {"type": "error", "error": error, "usage": usage, "model": "gpt-realtime-2.1-mini"}
    assert saved(message) == [message]
    assert saved({"id": "item_1"}, {"item_id": "item_1"}) == [
        {"id": "<id 2>"},
        {"item_id": "<id 2>"},
    ]


def test_a_run_of_audio_is_one_line():
    log = WireLog([])
    for _ in range(50):
        log.on_sent(AUDIO, is_text=False)
    assert [(x["frame"], x["times"], x["bytes"]) for x in log.lines()] == [("binary", 50, 8000)]
