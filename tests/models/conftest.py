import pytest

from tests.models.probe import Probe


@pytest.fixture
def session(harness):
    """Opens a bare session against a new fake of that provider."""

    async def start(provider, spec=(), **table):
        return await Probe.open(harness, await harness.fake(provider), spec, **table)

    return start


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr("bridge.models.base.error_watch.STALL_S", 0.05)
    monkeypatch.setattr("bridge.models.backboard.responses.SETTLE_S", 0.05)
    monkeypatch.setattr("bridge.models.openai_live.stream._SPEECH_WAIT_S", 0.05)
