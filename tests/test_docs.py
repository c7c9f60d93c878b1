"""The manual keeps up with the code."""

import re
import tomllib

import pytest

from bridge import carriers, models
from bridge.config import Config, parse_config
from bridge.settings import Table
from bridge.sip.settings import SipSettings
from tests.harness import merged
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tables(base=Table):
    for table in base.__subclasses__():
        yield from (table, *tables(table))


def test_every_key_is_documented():
    known = {Config, SipSettings, *map(carriers.settings_class, carriers.CARRIERS)}
    known |= {*map(models.settings_class, models.PROVIDERS), *tables()}
    keys = {key for table in known for key in table.known_keys()}
    as_code = re.findall(r"```.*?```|`[^`]+`", "".join(page.read_text() for page in PAGES), re.S)
    assert keys - set(re.findall(r"\w+", " ".join(as_code))) == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_loads_when_added_to_a_plain_config(page, monkeypatch):
    monkeypatch.setattr("bridge.models.local.install_hint", lambda: None)  # the extra is optional
    plain = {"carriers": {"twilio": {"auth_token": "made-up"}}}
    plain["agents"] = {"default": {"model": {"provider": "openai"}}}
    for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.S):
        variables = dict.fromkeys(["OPENAI_API_KEY", *re.findall(r"\$\{(\w+)", example)], "made-up")
        assert parse_config(merged(plain, tomllib.loads(example)), page, variables).agents
