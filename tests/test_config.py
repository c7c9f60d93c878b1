"""A mistake in the config names the file, the key and the fix."""

import re

import pytest

from bridge.config import ConfigError, load_config
from tests.support import ROOT, write_wav

GOOD = """\
[server]
public_url = "https://voice.example.com/"

[carriers.twilio]
auth_token = "${MADE_UP_TOKEN}"

[agents.default]
instructions = "Héllo. It costs $5, or $${PRICE}."

[agents.default.model]
provider = "openai"
"""
ENV = "MADE_UP_TOKEN=abc\nOPENAI_API_KEY=sk-made-up\n"
TOOL = '[[agents.default.tools]]\nname = "find"\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def load(text=GOOD, env=ENV):
        for name, content in (("my.toml", text), (".env", env)):
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else content.encode()
            )
        return load_config(tmp_path / "my.toml")

    return load


def under(table, line):
    return GOOD.replace(f"[{table}]\n", f"[{table}]\n{line}\n")


def with_instructions(line):
    return re.sub("instructions = .*", line, GOOD)


def test_variables_defaults_and_paths(load, tmp_path, monkeypatch):
    config = load(under("server", 'port = "${NO_SUCH_PORT:-9000}"'))
    agent = config.agents["default"]
    assert agent.instructions == "Héllo. It costs $5, or ${PRICE}."
    assert (agent.model.key, config.server.port) == ("sk-made-up", 9000)
    assert (config.server.public_url, config.server.data_dir) == (
        "https://voice.example.com",
        tmp_path / "data",
    )
    assert "sk-made-up" not in repr(config)
    monkeypatch.setenv("OPENAI_API_KEY", 'from "the" environment')
    assert load().agents["default"].model.key == 'from "the" environment'


@pytest.mark.parametrize(
    "saved", [lambda text: "\ufeff" + text, lambda text: text.replace("\n", "\r\n"), str.rstrip]
)
def test_files_as_editors_save_them(load, saved):
    assert load(saved(GOOD), saved(ENV)) == load()


@pytest.mark.parametrize(
    "line", ['export MADE_UP_TOKEN = "abc"', "MADE_UP_TOKEN=abc  # note", "MADE_UP_TOKEN=' abc'"]
)
def test_env_lines_as_people_type_them(load, line):
    assert load(env=f"{line}\nOPENAI_API_KEY=sk-made-up") == load()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("MADE_UP_TOKEN: abc", r"\.env: line 3 must be NAME=value"),
        ('MADE_UP_TOKEN="abc', r"\.env: line 3 .*quotes closed"),
        ("MADE_UP_TOKEN=$(openssl rand -hex 16)", "auth_token: .*does not expand"),
        ("MADE_UP_TOKEN=${OTHER}", "auth_token: .*does not expand"),
    ],
)
def test_an_env_line_that_only_a_shell_could_read_is_refused(load, line, message):
    with pytest.raises(ConfigError, match=message):
        load(env=f"OPENAI_API_KEY=sk-made-up\n\n{line}\n")


def test_a_blank_variable_hides_no_value(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "")
    assert load(env=f"{ENV}OPENAI_API_KEY=").agents["default"].model.key == "sk-made-up"


def test_instructions_come_from_a_file_as_it_is_written(load, tmp_path):
    text, file = with_instructions('instructions_file = "a.md"'), tmp_path / "a.md"
    file.write_bytes('\ufeffSay "héllo"\r\nto {{caller}} for ${5}.'.encode())
    assert load(text).agents["default"].instructions == 'Say "héllo"\nto {{caller}} for ${5}.'
    for content in (b"", rb"{\rtf1 Hi}", "é".encode("cp1252"), "Hi".encode("utf-16-le")):
        file.write_bytes(content)
        with pytest.raises(ConfigError, match=r"instructions_file: .*a\.md .*UTF-8 text"):
            load(text)


@pytest.mark.parametrize(
    ("typed", "kept"),
    [("HTTPS://a.example/ ", "https://a.example"), ("https://a.example/apps/voice",) * 2],
)
def test_public_urls_as_people_type_them(load, typed, kept):
    assert load(GOOD.replace("https://voice.example.com/", typed)).server.public_url == kept


def test_a_number_finds_its_agent_however_it_is_written(load):
    sales = '[agents.sales]\nnumbers = ["+44 (0)20 7946-0000", "100"]\nmodel.provider = "echo"\n'
    config = load(f"{GOOD}{sales}[sip]\n")  # which may name an extension
    dialled = ["+442079460000", "442079460000", "100", "+12025550100"]
    assert [*map(config.agent_for, dialled)] == ["sales", "sales", "sales", "default"]
    with pytest.raises(ConfigError, match="has 100, as other does"):
        load(f"{GOOD}{sales}{sales.replace('sales', 'other').replace('+44', '+45')}[sip]\n")


def test_agents_share_the_sound_of_one_file(load, tmp_path):
    write_wav(tmp_path / "a.wav", bytes(160))
    agent = 'greeting.file = "a.wav"\nmodel.provider = "echo"\n'
    agents = load(f"{GOOD}[agents.a]\n{agent}[agents.b]\n{agent}").agents
    assert agents["a"].greeting.file is agents["b"].greeting.file


def test_a_dollar_in_a_secret_stays(load):
    assert load(env=ENV.replace("made-up", "a${b}c")).agents["default"].model.key == "sk-a${b}c"


def test_a_key_for_openai_is_not_sent_to_a_compatible_server(load):
    text = GOOD.replace('"openai"', '"openai-preview"\nurl = "wss://other.example.com"')
    assert load(text).agents["default"].model.key == ""


MODEL = "agents.default.model"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (under("server", "prot = 1"), 'server.prot: .* did you mean "port"'),
        (under("server", 'port = "eighty"'), "server.port: must be a whole number"),
        (under("server", "max_calls = 0"), "server.max_calls: must be greater than or equal to 1"),
        (under("server", 'admin_token = " "'), "server.admin_token: is empty"),
        (
            under("server", 'admin_token = "${NOT_SET}"'),
            "server.admin_token: NOT_SET is not set.*.env",
        ),
        (under("server", "node = “a”"), "line 2.*straight quotes"),
        (under("server", "node = a"), "line 2.*quotes"),
        (under("server", 'data_dir = "C:\\Users"'), "line 2.*single quotes"),
        (f"```toml\n{GOOD}```", "line 1.*Remove the ```"),
        (
            under("server", 'admin_token = "$MY_TOKEN"'),
            r"admin_token: write a variable as \$\{NAME",
        ),
        (under("server", 'admin_token = "${ MY_TOKEN }"'), "admin_token: write a variable as"),
        (under("agents.default", "max_call_s = true"), "max_call_s: must be a number"),
        (under("server", 'overflow_to = "front desk"'), "overflow_to: must be a phone number"),
        (GOOD + TOOL + 'url = "http://a.example"\nprivate_entry.argument = "pin"', "url: .*https"),
        (GOOD + TOOL + 'url = "https://a:b@a.example"\nheaders.authorization = "c"', "remove one"),
        (GOOD.encode("utf-16"), "save it again as UTF-8"),
        (under("server", 'node = "a"\nnode = "b"'), "line 3.*keep only one"),
        (GOOD.replace("It costs", "\nIt costs"), "line 8.*several lines"),
        (GOOD.replace("$5", '"five"'), "line 8.*quotes inside"),
        ("server:\n  port: 8080\n", "line 1.*not YAML"),
        (under("server", 'host = "localhost:8080"'), "server.host: .*no port"),
        (GOOD.replace("https://", "https://me:secret@"), "server.public_url: .*no login"),
        (under("agents.default", 'voice = "a"'), r"default.voice: .*but in \[agents.NAME.model\]$"),
        (GOOD + 'instructions = "Hi"', rf"{MODEL}.instructions: .*but in \[agents.NAME\]$"),
        (GOOD.replace("carriers.", ""), r"twilio: .*but in \[carriers.twilio\]$"),
        (GOOD + "transport = 'json'", f"{MODEL}.transport: is not a setting here; there are"),
        (under("carriers.twilio", 'url = "a"'), 'twilio.url: .*did you mean "api_url"'),
        (GOOD.replace(".default", ""), r"agents: .*\[agents.default\]"),
        (under("agents.default", 'greeting = "Hi"'), "greeting: must be a table, .* text, file"),
        (GOOD + "max_sessions = true", "max_sessions: must be a number"),
        (under("agents.default", 'closed_on = ["25/12/2027"]'), "must be a date, such as"),
        (under("agents.default", 'hold_sound = "~nobody-at-all/a.wav"'), "cannot read"),
        (under("agents.default", 'numbers = ["(202) 555-0101"]'), "numbers: .*country code"),
        (under("agents.default", 'numbers = ["+1202555010, +1202555011"]'), "must be one number"),
        (under("agents.default", 'instructions_file = "a.md"'), "instructions_file: .*remove one"),
        (with_instructions('instructions = "a.md"'), "instructions: .*use instructions_file"),
        (with_instructions('instructions_file = "a.md"'), "instructions_file: cannot read .*a.md"),
        (GOOD.replace("https://", ""), "server.public_url: .*https://"),
        (GOOD.replace("https://", "http://"), "server.public_url: .*https://"),
        (GOOD.replace(".com/", ".com/twilio/voice"), "server.public_url: .*remove /twilio/voice"),
        (GOOD.replace("public_url =", 'host = "0.0.0.0" #'), "server.public_url: is missing"),
        (GOOD.replace("twilio", "twillio"), 'carriers.twillio: .* did you mean "twilio"'),
        (GOOD.replace("auth_token", "#"), "carriers.twilio.auth_token: is missing"),
        (GOOD.replace("agents", "agent"), 'agent: .* did you mean "agents"'),
        (GOOD.replace('"openai"', '"OpenAI"'), f'{MODEL}.provider: .* did you mean "openai"'),
        (GOOD.replace('"openai"', '"azure"'), f"{MODEL}.url: is missing"),
        (GOOD + 'url = "ws://models.example.com"', f"{MODEL}.url: is not encrypted"),
        (GOOD + 'audio = "opus"', f'{MODEL}.audio: openai cannot do "opus"; use auto, pcm16'),
        (GOOD + "transcriber = true", f"{MODEL}.transcriber: .*false"),
        (
            GOOD + "options.audio.input.format = 1",
            f"{MODEL}.options.audio.input.format: .*set audio",
        ),
        (GOOD + 'options.audio = "@null"', f"{MODEL}.options.audio.*belongs to the bridge"),
        (
            GOOD + 'turn_detection.eagerness = "low"',
            f"{MODEL}.turn_detection.eagerness: does not go",
        ),
        (under("agents.default", "numbers = [12025550101]"), r"default.numbers\[0\]: .*in quotes"),
        (under("agents.default", 'numbers = "+12025550101"'), "default.numbers: must be a list"),
        (
            under("agents.default", 'greeting.file = "no.wav"'),
            "greeting.file: cannot read .*no.wav",
        ),
        (under("agents.default", 'time_zone = "PST"'), "time_zone: .*Europe/London"),
        (under("agents.default", 'opening_hours.mon = "9-5"'), "opening_hours: .*09:00-17:30"),
        (under("agents.default", 'opening_hours.mon = "9:00-5:00"'), "opening_hours: .*ambiguous"),
        (under("agents.default", 'opening_hours.mon = "09:00-17:00"'), "time_zone: is needed"),
        (under("agents.default", 'keypad.actions.0 = "transfer:x"'), "actions.0: .*transfers.x"),
        (under("agents.default", 'keypad.actions.0 = "person"'), "actions.0: .*transfer:NAME"),
        (under("agents.default", 'transfers.x.to = "+12025550103"'), "transfers: .*account_sid"),
        (GOOD.replace("Héllo", "{{calller}}"), r"instructions: .*\{\{caller\}\}"),
        (GOOD + TOOL, r"tools\[0\]: needs either url or function"),
        (GOOD + TOOL + 'function = "nowhere:f"', r"tools\[0\].function: .*No module named"),
        (GOOD + TOOL + 'function = "os.path:join"', r"tools\[0\].function: does not fit"),
        (GOOD + TOOL + 'parameters.type = "obj"', r"tools\[0\].parameters: .*JSON Schema at type"),
        (GOOD + (TOOL + 'url = "https://a.example"\n') * 2, r"tools\[1\].name: .*twice"),
    ],
    ids=lambda value: value if len(value) < 70 else "",
)
def test_a_mistake_is_explained(load, text, message):
    with pytest.raises(ConfigError, match=f"my.toml.*{message}") as error:
        load(text)
    assert "\n" not in str(error.value)


def test_a_missing_key_names_its_variable(load):
    with pytest.raises(ConfigError, match=f"{MODEL}.api_key: .*OPENAI_API_KEY in .env"):
        load(env="MADE_UP_TOKEN=abc\nOPENAI_API_KEY=")


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.toml")), ids=lambda path: path.stem)
def test_every_example_loads(path, monkeypatch):
    monkeypatch.setattr("bridge.models.local.install_hint", lambda: None)  # the extra is optional
    keys = ["OPENAI", "AZURE_OPENAI", "XAI", "GEMINI", "BACKBOARD"]
    for name in re.findall(r"\$\{(\w+)\}", path.read_text()) + [f"{key}_API_KEY" for key in keys]:
        monkeypatch.setenv(name, f"made-up-{name}")
    assert load_config(path).agents


@pytest.mark.parametrize(
    ("table", "key", "scheme"),
    [
        ("", MODEL, "ws"),
        (TOOL, r"tools\[0\]", "http"),
        ("[hooks.call_start]\n", "call_start", "http"),
        ("[hooks.call_end]\n", "call_end", "http"),
    ],
)
def test_nothing_goes_to_another_host_unencrypted_unless_that_is_allowed(load, table, key, scheme):
    remote = f'{GOOD}{table}url = "{scheme.upper()}://a.example/x"\n'
    with pytest.raises(ConfigError, match=f"{key}.url: .*use {scheme}s://, or .*allow_plaintext"):
        load(remote)
    assert load(f"{remote}allow_plaintext = true")
    for host in ("127.0.0.1", "localhost:81", "[::1]"):
        assert load(remote.replace("a.example", host))


def test_private_digits_never_go_unencrypted(load):
    tool = 'url = "http://a.example"\nallow_plaintext = true\nprivate_entry.argument = "pin"'
    with pytest.raises(ConfigError, match="url: would carry private digits"):
        load(GOOD + TOOL + tool)
