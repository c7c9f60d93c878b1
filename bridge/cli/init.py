import json
import os
import secrets
from argparse import Namespace
from pathlib import Path

from dotenv import dotenv_values

from bridge import models
from bridge.cli import CommandError
from bridge.cli.common import config_path
from bridge.settings import suggestion

_CONFIG = """\
[server]
host = "127.0.0.1"
port = 8080
{public_url}
admin_token = "${{CALLBRIDGE_ADMIN_TOKEN}}"

[carriers.twilio]
auth_token = "${{TWILIO_AUTH_TOKEN}}"
# account_sid = "AC..."  # needed for transfers and for calling out

[agents.default]  # takes every number that no other agent lists
{instructions}

[agents.default.model]
{model}
"""


async def run(options: Namespace) -> None:
    path, provider = config_path(options), options.provider
    if provider not in models.PROVIDERS:
        raise CommandError(f"--provider {provider}: {suggestion(provider, models.PROVIDERS)}")
    settings = models.settings_class(provider)
    required = [key for key, field in settings.model_fields.items() if field.is_required()]
    to_fill = {key: f"MODEL_{key.upper()}" for key in required if key != "provider"}
    model = [f'provider = "{provider}"', *(f'{k} = "${{{name}}}"' for k, name in to_fill.items())]
    if provider == "echo":
        model[0] += '  # says back what it hears; for a real model, "openai"'
    instructions = 'instructions = "You answer the phone. Be brief and friendly."'
    traits = settings.model_construct(provider=provider, url="", name="").traits
    text = _CONFIG.format(
        public_url=f"public_url = {json.dumps(options.public_url)}"
        if options.public_url
        else '# public_url = "https://voice.example.com"  # where carriers reach this server',
        instructions=instructions if traits.takes_instructions else "",
        model="\n".join(model),
    )
    blanks = [*to_fill.values(), *filter(None, [settings.key_variable])]
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
        blanks = _extend_env(path.with_name(".env"), blanks)
    except FileExistsError:
        raise CommandError(
            f"{path} exists already; remove it, or name another with --config"
        ) from None
    except OSError as error:
        raise CommandError(f"cannot write {error.filename}: {error.strerror}") from None
    print(f"Wrote {path}, and its secrets to {path.with_name('.env')}.")
    if blanks:
        print(f"Fill in {' and '.join(blanks)} there.")
    print("For real calls, also set TWILIO_AUTH_TOKEN to Twilio's own, and server.public_url.")
    print("Next: `callbridge check`, then `callbridge serve`.")


def _extend_env(path: Path, blanks: list[str]) -> list[str]:
    """Add the variables that are set nowhere, and return the blank ones among them."""
    known = os.environ.keys() | dotenv_values(path, encoding="utf-8-sig").keys()
    # A made-up carrier token lets `callbridge call` work at once, and nobody else.
    made_up = {
        name: secrets.token_hex(16) for name in ("CALLBRIDGE_ADMIN_TOKEN", "TWILIO_AUTH_TOKEN")
    }
    added = {k: v for k, v in (made_up | dict.fromkeys(blanks, "")).items() if k not in known}
    with open(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write("\n" * bool(file.tell()) + "".join(f"{k}={v}\n" for k, v in added.items()))
    return [name for name in blanks if name in added]
