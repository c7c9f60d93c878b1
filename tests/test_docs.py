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


def anchors(page):
    """The ids that GitHub gives a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.+)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_its_heading(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    page = tmp_path / "a.md"
    page.write_text(
        "## A call's `[end.hook]`\n```sh\n# comment\n```\n"
        "[1](#a-calls-endhook) [2](a.md#a-calls-endhook) [3](#comment) [4](a.md#gone) [5](b.md)"
    )
    assert list(broken_links(page)) == ["#comment", "a.md#gone", "b.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_example_loads_when_added_to_a_plain_config(page, monkeypatch):
    monkeypatch.setattr("bridge.models.local.install_hint", lambda: None)  # the extra is optional
    plain = {"carriers": {"twilio": {"auth_token": "made-up"}}}
    plain["agents"] = {"default": {"model": {"provider": "openai"}}}
    for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.S):
        variables = dict.fromkeys(["OPENAI_API_KEY", *re.findall(r"\$\{(\w+)", example)], "made-up")
        assert parse_config(merged(plain, tomllib.loads(example)), page, variables).agents
