"""Gemini on Vertex AI, with the real `google-auth` and a token endpoint on loopback."""

import json
import sys

import pytest
from google import genai
from google.oauth2.credentials import Credentials
from pydantic import ValidationError

from bridge.call.events import ModelFailed
from bridge.legs.model import Failed, Fault, Ready, SessionSpec
from bridge.models.base.trial import try_session
from bridge.models.gemini.settings import GeminiSettings
from tests.fakes.vertex import PROJECT, FakeVertex
from tests.support import tone_ms, until

pytestmark = pytest.mark.filterwarnings("ignore:.*load_credentials_from_file")


@pytest.fixture
async def fake(harness, tmp_path):
    fake = await harness.fake(FakeVertex)
    fake.write_credentials(tmp_path / "account.json")
    return fake


def settings_of(table, **environment):
    return GeminiSettings.model_validate(table, context={"environment": environment})


async def test_calls_share_a_token_that_is_fetched_at_start(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "who-pays")

    class WithAccount(FakeVertex):
        def table(self):
            self.write_credentials(tmp_path / "account.json")
            return super().table()

    bridge = await harness.bridge(WithAccount)
    await until(lambda: bridge.provider.tokens)
    await bridge.call()
    phone, model = await bridge.call()
    await model.speak(200)
    await until(lambda: tone_ms(phone.played, 500) >= 180)
    assert len(bridge.provider.tokens) == 1 and not bridge.events(ModelFailed)
    assert model.name == "gemini-live-2.5-flash"
    assert model.request.headers["x-goog-user-project"] == "who-pays"


async def test_a_later_session_has_the_token_that_was_fetched_meanwhile(fake, monkeypatch):
    monkeypatch.setattr("bridge.models.base.login.MIN_PAUSE_S", 0.01)
    monkeypatch.setattr("bridge.models.base.login._HANDSHAKE_S", 3599)
    settings = settings_of(fake.table())
    settings.login.start()
    await until(lambda: fake.tokens)
    fake.token_lifetime_s = 7200
    await until(lambda: len(fake.tokens) > 1)
    await settings.login.renew()
    assert isinstance(await try_session(settings, SessionSpec()), Ready)
    assert fake.sessions[0].request.headers["Authorization"] == f"Bearer {fake.tokens[-1]}"


@pytest.mark.parametrize("is_in_process", [True, False])
async def test_the_usual_variable_names_the_credentials(fake, monkeypatch, is_in_process):
    variable = {"GOOGLE_APPLICATION_CREDENTIALS": fake.credentials_file}
    monkeypatch.setenv(*next(iter(variable.items())))  # either way, so no search goes further
    table = fake.table() | {"vertex": {"project": PROJECT}}
    settings = settings_of(table, GEMINI_API_KEY="unused", **({} if is_in_process else variable))
    assert (settings.vertex.credentials_file is None) == is_in_process
    assert isinstance(await try_session(settings, SessionSpec()), Ready)


@pytest.mark.parametrize(
    ("status", "body", "fault", "detail"),
    [
        (400, '{"error": "invalid_grant"}', Fault.BAD_KEY, "invalid_grant"),
        (502, "<html>", Fault.UNREACHABLE, "HTTP 502"),
        (429, "Slow down", Fault.UNREACHABLE, "HTTP 429"),
    ],
)
async def test_a_refusal_is_told_from_an_outage(fake, status, body, fault, detail):
    fake.token_refusal = (status, body)
    failure = await try_session(settings_of(fake.table()), SessionSpec())
    assert failure.fault is fault and failure.detail.startswith(f"login failed: {detail}")


async def test_a_damaged_key_is_named_and_not_quoted(fake, tmp_path):
    fake.write_credentials(tmp_path / "account.json", private_key="a-secret")
    failure = await try_session(settings_of(fake.table()), SessionSpec())
    assert failure.fault is Fault.BAD_KEY and "account.json" in failure.detail
    assert "a-secret" not in failure.detail


async def test_a_token_that_the_service_quotes_is_not_logged(fake):
    fake.close_at_setup = (1008, "Permission denied for ya29.made-up-0")
    detail = "socket closed with code 1008 Permission denied for [key]"
    failure = await try_session(settings_of(fake.table()), SessionSpec())
    assert failure == Failed(Fault.BAD_KEY, detail)


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("global", "gemini-live-2.5-flash"),
        ("eu", "google/gemini-live-2.5-flash"),
        ("us", "publishers/google/models/gemini-live-2.5-flash"),
        ("europe-west4", "projects/other/locations/europe-west4/endpoints/7"),
    ],
)
async def test_the_url_and_the_model_path_are_the_sdks(monkeypatch, location, name):
    seen = {}

    class NoSocket:
        def __init__(self, url, **options):
            seen["url"] = url

        async def __aenter__(self):
            return self

        async def __aexit__(self, *error):
            return False

        async def send(self, setup):
            seen["model"] = json.loads(setup)["setup"]["model"]
            raise Stop

    monkeypatch.setattr("google.genai.live.ws_connect", NoSocket)
    where = {"project": PROJECT, "location": location}
    client = genai.Client(vertexai=True, credentials=Credentials("made-up"), **where)
    with pytest.raises(Stop):
        await client.aio.live.connect(model=name).__aenter__()
    settings = settings_of({"provider": "gemini", "name": name, "vertex": where})
    assert settings.url == seen["url"].replace("//ws/", "/ws/")
    assert settings.vertex.model_path(name) == seen["model"]


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"api_key": "made-up", "vertex": {"project": PROJECT}}, "not used with vertex"),
        ({"vertex": {"project": "a/b"}}, "must be an id"),
        ({"vertex": {"project": PROJECT, "location": "example.com/"}}, "or a region"),
        ({"vertex": {"project": PROJECT, "credentials_file": "none.json"}}, "cannot read"),
    ],
)
def test_a_mistake_is_named(table, named):
    with pytest.raises(ValidationError, match=named):
        settings_of({"provider": "gemini"} | table)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "bridge.models.gemini.google_auth", None)
    with pytest.raises(ValidationError, match=r"\[vertex\]"):
        settings_of({"provider": "gemini", "vertex": {"project": PROJECT}})
