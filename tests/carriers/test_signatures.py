"""Who gets in: each carrier's signature, with a changed, stale or missing part."""

import base64
import hashlib
import json
import time
from urllib.parse import urlencode

import aiohttp
import jwt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plivo.utils import signature_v3
from pydantic import SecretStr
from signalwire.core.security import webhook_validator
from telnyx.lib.webhook_verification import verify_webhook_signature
from twilio.request_validator import RequestValidator

from bridge.carriers.plivo import signature as plivo_signature
from bridge.carriers.telnyx import signature as telnyx_signature
from bridge.carriers.twiml import signalwire, twilio
from bridge.carriers.vonage import tokens as vonage_tokens
from bridge.carriers.webhook.request import Webhook
from tests.fakes import plivo, telnyx, vonage
from tests.fakes.twilio import FakeTwilio, TwilioPhone

URL, KEY = "https://bridge.example.com/any/voice", vonage.SECRET
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
TWILIO = twilio.TwilioSettings(auth_token=KEY, shared_key="made-up-shared-key")
SIGNALWIRE = signalwire.SignalWireSettings(signing_key=KEY)
TELNYX_KEYS = [telnyx_signature.read_public_key(telnyx.PUBLIC_KEY)]


def twilio_headers(url, form, name="X-Twilio-Signature"):
    return {name: RequestValidator(KEY).compute_signature(url, form)}


def plivo_headers(text):
    signature = signature_v3.get_signature_v3(KEY, text.decode(), "1").decode()
    return {"X-Plivo-Signature-V3": signature, "X-Plivo-Signature-V3-Nonce": "1"}


def vonage_headers(payload, algorithm="HS256", **claims):
    claims = {"iat": int(time.time()), "payload_hash": hashlib.sha256(payload).hexdigest()} | claims
    claims = {name: value for name, value in claims.items() if value is not None}
    key = {"HS256": jwt.Key.from_secret(KEY), "none": None}[algorithm]
    return {"Authorization": f"Bearer {jwt.encode(claims, key, algorithm)}"}


SCHEMES = {
    "twilio": (twilio_headers, lambda webhook: twilio.is_authentic(TWILIO, webhook)),
    "signalwire": (
        lambda url, form: twilio_headers(url, form, "X-SignalWire-Signature"),
        lambda webhook: signalwire.is_authentic(SIGNALWIRE, webhook),
    ),
    "plivo": (
        lambda url, form: plivo_headers(signature_v3.construct_post_url(url, form)),
        lambda webhook: plivo_signature.verify(KEY, webhook),
    ),
    "telnyx": (
        lambda url, form: telnyx.FakeTelnyx().signature(url, form),
        lambda webhook: telnyx_signature.verify(TELNYX_KEYS, webhook),
    ),
    "vonage": (
        lambda url, form: vonage_headers(urlencode(form).encode()),
        lambda webhook: vonage_tokens.verify(KEY, webhook),
    ),
}
every_scheme = pytest.mark.parametrize(("sign", "verify"), SCHEMES.values(), ids=SCHEMES)
names = st.text("abAB_1", min_size=1, max_size=4)


def post(url, form, headers):
    return Webhook("POST", url, FORM | headers, urlencode(form).encode())


@every_scheme
@given(
    st.dictionaries(names, st.text(max_size=8), max_size=5), st.sampled_from(["", "?b=x%20y&a="])
)
def test_any_signed_form_is_taken_and_a_changed_one_is_not(sign, verify, form, query):
    headers = sign(URL + query, form)
    assert verify(post(URL + query, form, headers))
    assert not verify(post(URL + query, form | {"From": "another"}, headers))


@every_scheme
@given(st.text(st.characters(codec=None), max_size=90), st.binary(max_size=20))
def test_junk_in_any_header_is_refused_and_raises_nothing(sign, verify, junk, body):
    good = sign(URL, {"To": "1"})
    for name in good:
        assert not verify(post(URL, {"To": "1"}, good | {name: f"{junk}x"}))
        assert not verify(Webhook("POST", URL, good | {name: f"Bearer {junk}"}, body))
    assert not verify(post(URL, {"To": "1"}, {}))


@every_scheme
def test_a_signature_for_nothing_does_not_cover_a_json_body(sign, verify):
    assert not verify(Webhook("POST", URL, sign(URL, {}), b'{"CallSid":"1","uuid":"1"}'))


@pytest.mark.parametrize(
    ("signed", "taken"),
    [
        ("https://bridge.example.com:443/any/voice", True),
        ("http://bridge.example.com/any/voice", False),
        (f"{URL}/", False),
    ],
)
def test_twilio_may_sign_with_the_port_but_no_other_address(signed, taken):
    webhook = post(URL, {"To": "1"}, twilio_headers(signed, {"To": "1"}))
    assert twilio.is_authentic(TWILIO, webhook) == taken


@pytest.mark.parametrize(("algorithm", "taken"), [("SHA1", True), ("SHA256", False), ("X", False)])
def test_twilios_shared_key_is_used_with_the_digest_that_is_named(algorithm, taken):
    headers = {
        "X-Twilio-Signature": RequestValidator("made-up-shared-key").compute_signature(URL, {}),
        "X-Twilio-Webhooks-Signature-Settings": f"key=SK1,algorithm=HMAC_{algorithm}",
    }
    assert twilio.is_authentic(TWILIO, post(URL, {}, headers)) == taken


@pytest.mark.parametrize(
    ("header", "digest"),
    [
        ("X-SignalWire-Signature", webhook_validator._hex_hmac_sha1),
        ("X-SignalWire-Sha256-Signature", webhook_validator._hex_hmac_sha256),
    ],
)
def test_signalwire_signs_json_in_hex(header, digest):
    headers = {header: digest(KEY, URL + '{"a":1}')}
    assert signalwire.is_authentic(SIGNALWIRE, Webhook("POST", URL, headers, b'{"a":1}'))
    assert not signalwire.is_authentic(SIGNALWIRE, Webhook("POST", URL, headers, b'{"a":2}'))


@pytest.mark.parametrize(("scheme", "taken"), [("wss", True), ("http", True), ("https", False)])
def test_plivo_has_two_forms_for_a_stream(scheme, taken):
    headers = plivo_headers(f"{scheme}://bridge.example.com/s".encode())
    webhook = Webhook("GET", "wss://bridge.example.com/s", headers, b"")
    assert plivo_signature.verify(KEY, webhook) == taken


@pytest.mark.parametrize("header", ["X-Plivo-Signature-V3", "X-Plivo-Signature-Ma-V3"])
def test_plivo_may_list_several_signatures_under_either_header(header):
    headers = plivo_headers(signature_v3.construct_get_url(f"{URL}?b=2&a=1", {}))
    headers[header] = "AAAA," + headers.pop("X-Plivo-Signature-V3")
    assert plivo_signature.verify(KEY, Webhook("GET", f"{URL}?b=2&a=1", headers, b""))


def test_telnyxs_sdk_takes_what_the_fake_and_the_simulated_phone_sign():
    verify_webhook_signature(
        "To=1", telnyx.FakeTelnyx().signature(URL, {"To": 1}), telnyx.PUBLIC_KEY
    )
    key = telnyx_signature.test_call_key(SecretStr("made-up-test-call-secret"))
    public = base64.b64encode(key.public_key().public_bytes_raw()).decode()
    headers = telnyx_signature.sign(key, b"To=1")
    verify_webhook_signature("To=1", headers, public)
    assert not telnyx_signature.verify(TELNYX_KEYS, post(URL, {"To": "1"}, headers))


def test_telnyx_cannot_sign_a_get():
    headers = telnyx.FakeTelnyx().signature(URL, {})
    assert not telnyx_signature.verify(TELNYX_KEYS, Webhook("GET", f"{URL}?To=1", headers, b""))


@pytest.mark.parametrize("carrier", [telnyx.FakeTelnyx, vonage.FakeVonage])
async def test_a_timed_signature_is_good_for_five_minutes_either_way(harness, carrier):
    fake = (await harness.bridge(carrier=carrier)).carrier
    for fake.clock_error_s, taken in {-400: False, 400: False, -200: True, 200: True}.items():
        assert bool(await fake.ring()) == taken


@pytest.mark.parametrize(
    "claims",
    [{"exp": 1}, {"iat": None}, {"iat": "x"}, {"payload_hash": None}, {"algorithm": "none"}],
)
def test_vonage_needs_every_claim_to_hold(claims):
    webhook = Webhook("POST", URL, vonage_headers(b"{}", **claims), b"{}")
    assert not vonage_tokens.verify(KEY, webhook)


def test_vonage_hashes_the_fields_as_compact_json():
    headers = vonage_headers(b'{"to":"1","from":"2"}')
    spaced = json.dumps({"to": "1", "from": "2"}).encode()
    assert vonage_tokens.verify(KEY, Webhook("POST", URL, headers, spaced))
    assert vonage_tokens.verify(KEY, Webhook("GET", f"{URL}?to=1&from=2", headers, b""))
    assert not vonage_tokens.verify(KEY, Webhook("GET", f"{URL}?to=1&from=3", headers, spaced))


@pytest.mark.parametrize("carrier", [FakeTwilio, plivo.FakePlivo, vonage.FakeVonage])
async def test_signed_streams_need_more_than_the_token(harness, carrier):
    bridge = await harness.bridge(
        carrier=carrier, carriers={carrier.name: {"signed_streams": True}}
    )
    connect = bridge.carrier.http.ws_connect
    bridge.carrier.http.ws_connect = lambda url, **_: connect(url)
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        await bridge.carrier.ring()


async def test_a_refusal_logs_the_address_that_was_checked_without_its_token(harness, logs):
    bridge = await harness.bridge()
    phone = TwilioPhone(bridge.carrier)
    url = (await phone.webhook()).find("Connect/Stream").get("statusCallback")
    bridge.carrier.forges = True
    assert await phone.post(url, CallStatus="completed") == 403
    (refusal,) = [line for line in logs if line["event"] == "signature refused"]
    assert refusal["checked_url"] == "https://bridge.example.com/twilio/event/a/TOKEN/stream"
