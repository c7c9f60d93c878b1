import json
import re
import shutil
import stat
import subprocess
import tomllib
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import ValidationError

from bridge import carriers
from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.cli.starters import LINES, OWNERS, made_up_value
from bridge.config.loading import misnamed_env_file, read_variables
from bridge.config.mistakes import explain
from bridge.config.providers import provider_class
from bridge.config.tables import Server
from bridge.settings import suggestion

_CONFIG = """\
[server]
# The systemd unit and the container set these variables. After :- comes the default.
host = "${{CALLBRIDGE_HOST:-127.0.0.1}}"
port = "${{CALLBRIDGE_PORT:-8080}}"
node = "${{CALLBRIDGE_NODE:-a}}"
workers = "${{CALLBRIDGE_WORKERS:-1}}"
peer_url = "${{CALLBRIDGE_PEER_URL:-}}"
data_dir = "${{CALLBRIDGE_DATA_DIR:-data}}"
{public_url}
admin_token = "${{CALLBRIDGE_ADMIN_TOKEN}}"

[records]
keep_days = 30  # older calls are deleted, with their transcripts and recordings

{line}

[agents.default]  # takes every number that no other agent lists
{instructions}

[agents.default.model]
{model}
"""
_INSTRUCTIONS = 'instructions = "You answer the phone. Be brief and friendly."'
_EXAMPLE_FILES = ("cases.toml", "backend.py", "billing.py", "notice.wav")
_PUBLIC_URL = re.compile(r"(?m)^(# )?public_url = .*")
_VARIABLE = re.compile(r"(?m)^[^#\n]*\$\{(\w+)\}")  # one with no default
_OTHER_LOGINS = {"vertex"}  # keys of a model that needs no API key
_NOT_FOR_GIT = (".env", "/data/")


@dataclass(frozen=True)
class _Start:
    """What is to be written."""

    config: str
    files: dict[str, bytes] = field(default_factory=dict)  # beside the config
    next_steps: str = "`callbridge check`, then `callbridge serve`"


async def run(options: Namespace) -> None:
    path, public_url = config_path(options), _public_url_line(options.public_url)
    if options.example and options.carrier:
        raise CommandError("an example has its own carrier; leave out --carrier")
    if options.example:
        start = _example(options.example)
    else:
        start = _plain(options.provider, options.carrier or "twilio", path.parent)
    start = replace(start, config=_with_public_url(start.config, public_url))
    if path.exists():
        raise CommandError(f"{path} exists already; remove it, or name another with --config")
    for name, content in start.files.items():
        other = path.with_name(name)
        if other == path or (other.exists() and other.read_bytes() != content):
            raise CommandError(f"{other} would be overwritten; use an empty folder")
    _write(path, start)
    if not options.public_url and _needs_public_url(start.config):
        print(f"For real calls, set server.public_url in {path}.")
    print(f"Next: {start.next_steps}.")


def _example(name: str) -> _Start:
    """A wheel has them inside the package, and a checkout in configs/."""
    package = Path(__file__).parents[1]
    folder = package / "examples"
    folder = folder if folder.is_dir() else package.parent / "configs"
    paths = {path.stem: path for path in folder.glob("*.toml")}
    paths |= {path.parent.name: path for path in folder.glob("*/callbridge.toml")}
    if name not in paths:
        raise CommandError(f"--example {name}: {suggestion(name, sorted(paths))}")
    start = _Start(paths[name].read_text("utf-8"))
    if paths[name].parent == folder:
        return start
    files = {each: paths[name].with_name(each).read_bytes() for each in _EXAMPLE_FILES}
    next_steps = "`callbridge test`; the top of the config says how to take calls"
    return replace(start, files=files, next_steps=next_steps)


def _plain(provider: str, carrier: str, folder: Path) -> _Start:
    if carrier not in LINES:
        raise CommandError(f"--carrier {carrier}: {suggestion(carrier, LINES)}")
    try:
        settings = provider_class(provider, folder.resolve())
    except ValueError as error:
        raise CommandError(f"--provider {error}") from None
    required = [key for key, info in settings.model_fields.items() if info.is_required()]
    to_fill = {key: f"MODEL_{key.upper()}" for key in required if key != "provider"}
    model = [f'provider = "{provider}"', *(f'{k} = "${{{name}}}"' for k, name in to_fill.items())]
    if provider == "echo":
        model[0] += '  # says back what it hears; for a real model, "openai"'
    if provider == "backboard":
        model[1] += "  # a provider and a model, such as openai/gpt-realtime-2.1-mini"
    if provider == "elevenlabs":
        model[1] += "  # the agent's id"
        model.append("# manage_agent = true  # lets the bridge give that agent what calls need")
    traits = settings.model_construct(provider=provider, url="", name="").traits
    text = _CONFIG.format(
        public_url=_public_url_line(None),
        line=LINES[carrier].strip(),
        instructions=_INSTRUCTIONS if traits.takes_instructions else "",
        model="\n".join(model),
    )
    return _Start(text)


def _variables(config: str, folder: Path) -> list[str]:
    """Those that the config names, and those in which its models look for their keys."""
    names: list[str | None] = _VARIABLE.findall(config)
    for agent in tomllib.loads(config)["agents"].values():
        for model in (agent.get("model", {}), *agent.get("fallbacks", ())):
            if "provider" in model and "api_key" not in model:
                settings = provider_class(model["provider"], folder.resolve())
                names.append(None if model.keys() & _OTHER_LOGINS else settings.key_variable)
    return list(filter(None, names))


def _write(path: Path, start: _Start) -> None:
    wanted = {name: made_up_value(name) for name in _variables(start.config, path.parent)}
    known, env_path = read_variables(path), path.with_name(".env")
    if misnamed := misnamed_env_file(path):
        raise CommandError(f"{misnamed} is not read; rename it to .env")
    if _is_tracked_by_git(env_path):
        raise CommandError(
            f"{env_path} is for secrets, but in git; run: git rm --cached {env_path}"
        )
    try:
        _keep_from_git(path.with_name(".gitignore"))
        _make_private(env_path)
        _append(env_path, [f"{name}={text}" for name, text in wanted.items() if name not in known])
        for name, content in start.files.items():
            path.with_name(name).write_bytes(content)
        path.write_text(start.config, "utf-8")  # last, so that a failed run can be repeated
    except OSError as error:
        raise CommandError(f"cannot write {error.filename or path}: {error.strerror}") from None

    print(f"Wrote {path}, and its secrets to {env_path}, which .gitignore keeps out of git.")
    if start.files:
        print(f"Beside it are {', '.join(start.files)}.")
    if blanks := [name for name, value in wanted.items() if not known.get(name, value)]:
        print(f"Fill in {' and '.join(blanks)} there.")
    for name in (wanted.keys() & OWNERS.keys()) - known.keys():
        print(f"For real calls, replace the made-up {name} there with {OWNERS[name]}'s own.")


def _with_public_url(config: str, public_url: str) -> str:
    """In place of an example's own, or in a new table if it has none and one was given."""
    if _PUBLIC_URL.search(config) or public_url.startswith("#"):
        return _PUBLIC_URL.sub(lambda _: public_url, config)
    if "[server]\n" not in config:
        config += "\n[server]\n"
    return config.replace("[server]\n", f"[server]\n{public_url}\n")


def _needs_public_url(config: str) -> bool:
    names = tomllib.loads(config).get("carriers", ())
    return any(carriers.settings_class(name).needs_public_url for name in names)


def _public_url_line(url: str | None) -> str:
    if not url:
        return '# public_url = "https://voice.example.com"  # where carriers reach this server'
    try:
        return f"public_url = {json.dumps(Server(public_url=url).public_url)}"
    except ValidationError as error:
        raise CommandError(explain(error)[0].replace("public_url:", "--public-url")) from None


def _is_tracked_by_git(path: Path) -> bool:
    command = ["git", "-C", str(path.parent), "ls-files", path.name]
    return bool(shutil.which("git") and subprocess.run(command, capture_output=True).stdout)


def _keep_from_git(gitignore: Path) -> None:
    """Even outside a repository, since `git init` may come later."""
    listed = gitignore.read_text("utf-8-sig", "replace").splitlines() if gitignore.exists() else []
    _append(gitignore, [pattern for pattern in _NOT_FOR_GIT if pattern not in listed])


def _make_private(path: Path) -> None:
    """A file that only a group can read is left so: the systemd unit needs that."""
    if not path.exists():
        path.touch(0o600)
    elif path.stat().st_mode & stat.S_IRWXO:
        path.chmod(0o600)


def _append(path: Path, lines: list[str]) -> None:
    if lines:
        with path.open("a", encoding="utf-8") as file:
            if file.tell():  # its last line may lack an end
                file.write("\n")
            file.writelines(f"{line}\n" for line in lines)
