import json
import secrets
import shutil
import stat
import subprocess
from argparse import Namespace
from pathlib import Path

from pydantic import ValidationError

from bridge import models
from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.config.loading import misnamed_env_file, read_variables
from bridge.config.mistakes import explain
from bridge.config.tables import Server
from bridge.settings import suggestion

_CONFIG = """\
[server]
# The systemd unit and the container set these variables. After :- comes the default.
host = "${{CALLBRIDGE_HOST:-127.0.0.1}}"
port = "${{CALLBRIDGE_PORT:-8080}}"
node = "${{CALLBRIDGE_NODE:-a}}"
data_dir = "${{CALLBRIDGE_DATA_DIR:-data}}"
{public_url}
admin_token = "${{CALLBRIDGE_ADMIN_TOKEN}}"

[records]
keep_days = 30  # older calls are deleted, with their transcripts and recordings

[carriers.twilio]
auth_token = "${{TWILIO_AUTH_TOKEN}}"
# account_sid = "AC..."  # needed for transfers and for calling out

[agents.default]  # takes every number that no other agent lists
{instructions}

[agents.default.model]
{model}
"""
_INSTRUCTIONS = 'instructions = "You answer the phone. Be brief and friendly."'
_MADE_UP = ("CALLBRIDGE_ADMIN_TOKEN", "TWILIO_AUTH_TOKEN")
_NOT_FOR_GIT = (".env", "/data/")


async def run(options: Namespace) -> None:
    path, provider = config_path(options), options.provider
    if provider not in models.PROVIDERS:
        raise CommandError(f"--provider {provider}: {suggestion(provider, models.PROVIDERS)}")
    if path.exists():
        raise CommandError(f"{path} exists already; remove it, or name another with --config")
    settings = models.settings_class(provider)
    required = [key for key, field in settings.model_fields.items() if field.is_required()]
    to_fill = {key: f"MODEL_{key.upper()}" for key in required if key != "provider"}
    model = [f'provider = "{provider}"', *(f'{k} = "${{{name}}}"' for k, name in to_fill.items())]
    if provider == "echo":
        model[0] += '  # says back what it hears; for a real model, "openai"'
    if provider == "elevenlabs":
        model[1] += "  # the agent's id"
        model.append("# manage_agent = true  # lets the bridge give that agent what calls need")
    traits = settings.model_construct(provider=provider, url="", name="").traits
    text = _CONFIG.format(
        public_url=_public_url_line(options.public_url),
        instructions=_INSTRUCTIONS if traits.takes_instructions else "",
        model="\n".join(model),
    )
    # A made-up carrier token lets `callbridge call` work at once, and nobody else.
    wanted = {name: secrets.token_hex(16) for name in _MADE_UP}
    wanted |= dict.fromkeys(filter(None, [*to_fill.values(), settings.key_variable]), "")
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
        path.write_text(text, encoding="utf-8")  # last, so that a failed run can be repeated
    except OSError as error:
        raise CommandError(f"cannot write {error.filename or path}: {error.strerror}") from None

    print(f"Wrote {path}, and its secrets to {env_path}, which .gitignore keeps out of git.")
    if blanks := [name for name, value in wanted.items() if not known.get(name, value)]:
        print(f"Fill in {' and '.join(blanks)} there.")
    if "TWILIO_AUTH_TOKEN" not in known:
        print("For real calls, replace the made-up TWILIO_AUTH_TOKEN there with Twilio's own.")
    if not options.public_url:
        print(f"For real calls, set server.public_url in {path}.")
    print("Next: `callbridge check`, then `callbridge serve`.")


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
            file.write("\n" * bool(file.tell()) + "".join(f"{line}\n" for line in lines))
