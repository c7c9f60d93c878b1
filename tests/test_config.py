"""A mistake in the config names the file, the key and the fix."""

import re
from datetime import datetime, timedelta

import pytest

from bridge.config import ConfigError, load_config
from bridge.config.loading import read_variables
from tests.support import ROOT, tone, write_wav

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
SOUND = tone(500, 100, ("pcm", 8000))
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


def test_an_env_value_in_quotes_may_span_lines(tmp_path, caplog):
    path = tmp_path / ".env"
    path.write_text("""# A="it's\nKEY="a\n#b\\"\nC=d"  # note\nE='f\ng'\n""")
    variables = read_variables(tmp_path / "my.toml")
    assert (variables["KEY"], variables["E"]) == ('a\n#b"\nC=d', "f\ng") and "C" not in variables
    path.write_text(f"{path.read_text()}not an entry\n")
    with pytest.raises(ConfigError, match="line 7 must"):
        read_variables(tmp_path / "my.toml")
    assert not caplog.records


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


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (rb"{\rtf1 Hi}", "is Rich Text .*plain text"),
        (b"PK\x03\x04\x14\0\xe9", "is a Word or other office document.*plain text"),
        (b"%PDF-1.4\nHi", "is a PDF.*plain text"),
        ("é".encode("cp1252"), "is not UTF-8"),
        ("Hi".encode("utf-16-le"), "is not UTF-8"),
    ],
)
def test_a_prompt_that_is_not_text_is_refused_as_what_it_is(load, tmp_path, content, cause):
    (tmp_path / "a.md").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"instructions_file: .*a\.md {cause}"):
        load(with_instructions('instructions_file = "a.md"'))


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
    write_wav(tmp_path / "a.wav", SOUND)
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
        (under("agents.default", 'time_zone = "PST"'), "time_zone: .*America/Los_Angeles"),
        (under("agents.default", "max_call_s = 1,5"), "line 8.*1.5.*no comma"),
        (under("agents.default", "max_call_s = 3,600  # an hour"), "line 8.*no comma"),
        (under("agents.default", "keypad = { gather_s = 1,5 }"), "line 8.*no comma"),
        (under("agents.default", 'max_call_s = "1,5"'), "max_call_s: .*no comma"),
        (under("server", 'port = "${NO_PORT:-8,080}"'), "port: .*no comma"),
        (under("agents.default", "max_call_s = 10 min"), "line 8.*no unit"),
        (under("agents.default", "hold_after_s = .5"), "line 8.*such as 0.5"),
        (GOOD.replace("$5", "${5}"), r"instructions: \$\{5\} is no variable.*write \$\$\{5\}"),
        (GOOD.replace("$5", "${5.50}"), r"instructions: \$\{5.50\} is no variable"),
        (GOOD.replace("$5", "${{params.price}}"), r"instructions: .*write \$\$\{\{"),
        (GOOD.replace("$5", "${price}"), r"instructions: price is not set.*\$\$\{price\}"),
        ("a = " + "[" * 2000, "nested too deeply"),
        ("a = " + "9" * 5000, "digits"),
        ('["line 99"]\n["line 99"]\n', "at line 2.* keep only one"),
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


EXAMPLES = sorted(path for path in ROOT.glob("configs/**/*.toml") if path.stem != "cases")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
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


@pytest.mark.parametrize("key", ["greeting.file", "recovery.apology"])
@pytest.mark.parametrize(
    "pcm", [bytes(1600), b"\x08\0\xf8\xff" * 400, b"\0\x10" * 800], ids=["zeros", "hiss", "offset"]
)
def test_a_silent_recording_is_refused(load, tmp_path, key, pcm):
    write_wav(tmp_path / "a.wav", pcm)
    with pytest.raises(ConfigError, match=f"default.{key}: .*only silence"):
        load(under("agents.default", f'{key} = "a.wav"'))
    assert load(under("agents.default", 'hold_sound = "a.wav"'))  # how to have none


@pytest.mark.parametrize(
    ("saved", "typed", "message"),
    [
        ("sounds/notice.wav", r'"sounds\notice.wav"', r'backslash.*write "sounds/notice.wav"'),
        ("sounds/tone.wav", r'"sounds\tone.wav"', r'backslash.*write "sounds/tone.wav"'),
        ("sounds/notice.wav", r"'sounds\notice.wav'", r'backslash.*write "sounds/notice.wav"'),
        ("sounds/hello.wav", r'"sounds\hello.wav"', r"forward slashes"),
        ("Notice.WAV", '"notice.wav"', r"there is .*/Notice\.WAV"),
        ("notice.wav", '"Notice.WAV"', r"there is .*/notice\.wav"),
        ("Sounds/Notice.wav", '"sounds/notice.wav"', r"there is .*/Sounds/Notice\.wav"),
        ("notice.wav.wav", '"notice.wav"', r"there is .*/notice\.wav\.wav"),
        ("notice.wav", '"notice"', r"there is .*/notice\.wav"),
        ("notice.wav", '"notice.wav "', r"there is .*/notice\.wav"),
        ("e\u0301.wav", '"\u00e9.wav"', "there is .*/e\u0301\\.wav"),
    ],
)
def test_a_file_under_nearly_that_name_is_pointed_out(load, tmp_path, saved, typed, message):
    (tmp_path / saved).parent.mkdir(exist_ok=True)
    write_wav(tmp_path / saved, SOUND)
    with pytest.raises(ConfigError, match=message) as error:
        load(under("agents.default", f"greeting.file = {typed}"))
    assert str(error.value).isprintable()


def test_a_folder_that_is_yet_to_be_made_may_resemble_a_file(load, tmp_path):
    (tmp_path / "Data.txt").touch()
    assert load(under("server", 'data_dir = "data"')).server.data_dir == tmp_path / "data"
    with pytest.raises(ConfigError, match=r'data_dir: .*write "my/records"'):
        load(under("server", r'data_dir = "my\records"'))


@pytest.mark.parametrize("name", [".env.txt", "env", "env.txt", ".ENV", ".env.rtf"])
@pytest.mark.parametrize("text", [GOOD, GOOD.replace("${MADE_UP_TOKEN}", "t")], ids=["ours", "key"])
def test_an_env_file_under_another_name_is_pointed_out(load, tmp_path, name, text):
    load(text)
    (tmp_path / ".env").rename(tmp_path / name)
    with pytest.raises(ConfigError, match=rf"{name} is not read; rename it to \.env$"):
        load_config(tmp_path / "my.toml")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("EST", "America/New_York"),
        ("est", "America/New_York"),
        ("MST", "America/Denver"),
        ("HST", "Pacific/Honolulu"),
        ("GMT", "Europe/London"),
        ("GMT+0", "Europe/London"),
        ("Greenwich", "Europe/London"),
        ("Etc/GMT+5", "such as"),
        ("UTC-5", "such as"),
        ("IST", "Asia/Kolkata"),
        ("europe/paris", "Europe/Paris"),
        ("America/New York", "America/New_York"),
        ("Berlin", "Europe/Berlin"),
        ("Europe", "such as"),
        ("localtime", "such as"),
        ("", "such as"),
    ],
)
def test_a_time_zone_that_is_no_place_is_refused_with_one_that_is(load, typed, meant):
    with pytest.raises(ConfigError, match=f"time_zone: .*{meant}"):
        load(under("agents.default", f'time_zone = "{typed}"'))


@pytest.mark.parametrize(
    ("name", "july_hours"),
    [("America/New_York", -4), ("US/Eastern", -4), ("CET", 2), ("Japan", 9), ("UTC", 0)],
)
def test_a_time_zone_that_follows_its_clocks_is_kept(load, name, july_hours):
    zone = load(under("agents.default", f'time_zone = "{name}"')).agents["default"].time_zone
    assert zone.utcoffset(datetime(2027, 7, 1)) == timedelta(hours=july_hours)
