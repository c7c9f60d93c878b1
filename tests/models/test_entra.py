"""Azure's login, by the real `azure-identity` against token servers on loopback."""

import os
import socket
import sys

import pytest

from bridge.config import ConfigError, parse_config
from bridge.legs.model import Fault, Ready, SessionSpec
from bridge.models.base.trial import try_session
from tests.fakes.entra import CLIENT, SECRET, TENANT, FakeEntra
from tests.fakes.openai import FakeAzure
from tests.fakes.openai_live import FakeLive
from tests.harness import merged
from tests.support import ROOT, until

APP = {"AZURE_TENANT_ID": TENANT, "AZURE_CLIENT_ID": CLIENT, "AZURE_CLIENT_SECRET": SECRET}


@pytest.fixture
async def entra(harness, monkeypatch, tmp_path):
    """Leaves the library no way off loopback: no metadata address, and no developer's login."""
    fake = await harness.fake(FakeEntra)
    fake.certificate_authority.cert_pem.write_to_path(bundle := str(tmp_path / "ca.pem"))
    for name in list(os.environ):
        if name.startswith(("AZURE_", "IDENTITY_", "MSI_", "IMDS_", "MSAL_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", bundle)
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", f"https://{fake.address}")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
    monkeypatch.setenv("IDENTITY_ENDPOINT", f"http://{fake.host_address}/msi/token")
    monkeypatch.setenv("IDENTITY_HEADER", SECRET)
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            fake.complaints.append(f"a look-up of {host}")
            raise OSError
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    return fake


@pytest.fixture
def model(harness, entra):
    """The settings of a model at a fake that takes only the tokens of `entra`."""

    async def load(environment=APP, provider=FakeAzure, **table):
        class WithEntra(provider):
            def check_request(self, request):
                scheme, token = request.headers["Authorization"].split()
                assert scheme == "Bearer" and token in entra.tokens
                assert "api-key" not in request.headers

        load.fake = await harness.fake(WithEntra)
        table = merged(load.fake.table(), {"api_key": None, "auth": "entra"} | table)
        tables = {"agents": {"default": {"model": table}}}
        tables["carriers"] = {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:9"}}
        config = parse_config(tables, harness.folder / "callbridge.toml", environment)
        return config.agents["default"].model

    return load


@pytest.mark.parametrize("provider", [FakeAzure, FakeLive])
async def test_an_app_logs_in_once_for_all_its_sessions(model, entra, provider):
    scope = f"https://{provider.__name__.lower()}.example.com/.default"
    settings = await model(APP | {"OPENAI_API_KEY": "made-up"}, provider, entra={"scope": scope})
    for _ in range(2):
        assert isinstance(await try_session(settings, SessionSpec()), Ready)
    assert [request["scope"] for request in entra.requests] == [scope]


async def test_with_no_secret_it_uses_the_hosts_identity(model, entra):
    settings = await model(entra={"client_id": "made-up-identity"})
    assert isinstance(await try_session(settings, SessionSpec()), Ready)
    (request,) = entra.requests
    assert request["client_id"] == "made-up-identity"
    assert request["resource"] == "https://ai.azure.com"


@pytest.mark.parametrize("environment", [APP, {}])
async def test_the_token_renews_itself(model, entra, monkeypatch, environment):
    monkeypatch.setattr("bridge.models.base.login.MIN_PAUSE_S", 0.05)
    entra.lasts_s = 13  # the last ten are not used
    settings = await model(environment, entra={"scope": f"api://{len(environment)}/.default"})
    await try_session(settings, SessionSpec())
    entra.lasts_s = 3600
    await until(lambda: len(entra.tokens) > 1)
    await settings.login.renew()  # joins the renewal, if that has yet to finish
    await try_session(settings, SessionSpec())
    first, second = (each.request.headers["Authorization"] for each in model.fake.sessions)
    assert first != second


async def test_a_wrong_secret_is_a_bad_key_and_is_not_logged(model, logs, caplog):
    settings = await model(APP | {"AZURE_CLIENT_SECRET": "made-up-wrong-secret"})
    failure = await try_session(settings, SessionSpec())
    assert failure.fault is Fault.BAD_KEY and "AADSTS7000215" in failure.detail
    assert "wrong-secret" not in f"{failure} {logs} {caplog.text}"


@pytest.mark.parametrize(("environment", "detail"), [(APP, "503"), ({}, "managed identity")])
async def test_an_outage_is_not_taken_for_a_bad_key(model, entra, environment, detail):
    entra.is_down = True
    settings = await model(environment, entra={"scope": "api://outage/.default"})
    failure = await try_session(settings, SessionSpec())
    assert failure.fault is Fault.UNREACHABLE and detail in failure.detail


async def test_a_token_that_is_given_is_sent_and_needs_no_extra(model, entra, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.identity", None)
    entra.tokens.append("made-up-own-token")
    settings = await model({"AZURE_OPENAI_API_KEY": "made-up-own-token"})
    assert isinstance(await try_session(settings, SessionSpec()), Ready) and not entra.requests
    with pytest.raises(ConfigError) as refusal:
        await model()
    assert f"-m pip install -e '{ROOT}[azure]'" in str(refusal.value)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"entra": {"client_secret": SECRET}}, "entra.tenant_id: is missing"),
        ({"auth": None, "entra": {}}, 'entra: is used only with auth = "entra"'),
        ({"provider": FakeLive, "url": None}, "url: must be your Azure resource's"),
    ],
)
async def test_an_incomplete_login_is_refused_by_name(model, table, complaint):
    with pytest.raises(ConfigError, match=complaint):
        await model(**table)
