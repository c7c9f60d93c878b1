"""The tokens that open the operator's routes."""

import pytest

from bridge.config import ConfigError, builtin_config
from bridge.server import auth


@pytest.fixture(autouse=True)
def no_earlier_refusals(monkeypatch):
    monkeypatch.setattr(auth, "_wrong_tokens", auth.WrongTokenLog())


async def test_wrong_tokens_are_logged_without_flooding(harness, logs, monkeypatch):
    bridge = await harness.bridge()
    logs.clear()

    async def attempt(path, token):
        async with bridge.request("GET", path, token=token) as response:
            assert response.status == 401

    await attempt("/api/calls", None)  # as the console asks before anyone has signed in
    assert logs == []
    for number in range(120):
        await attempt("/metrics" if number else "/api/calls/Walpurgis", f"guess-{number}")
    assert [(line["event"], line["count"]) for line in logs] == [
        ("wrong token", count) for count in (1, 10, 100)
    ]
    assert (logs[0]["route"], logs[0]["peer"]) == ("/api/calls/{id}", "127.0.0.1")
    assert "guess" not in str(logs) and "Walpurgis" not in str(logs)
    monkeypatch.setattr(auth, "COUNT_FOR_S", 0)
    await attempt("/metrics", "guess")
    assert len(logs) == 4 and logs[-1]["count"] == 1


@pytest.mark.parametrize("key", ["admin_token", "metrics_token"])
def test_a_token_needs_sixteen_characters(key):
    for short in ("a", "fifteen-letters", " fifteen-letters "):
        with pytest.raises(ConfigError, match=f"server.{key}: .*16 characters.*openssl") as error:
            builtin_config(**{key: short})
    assert "fifteen" not in str(error.value)
    assert builtin_config(**{key: "sixteen-letters!"})
