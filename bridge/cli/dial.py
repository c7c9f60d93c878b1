import re
from argparse import Namespace
from typing import Any
from urllib.parse import quote

from bridge.cli import CommandError
from bridge.cli.api import Api, connect
from bridge.cli.common import config_path
from bridge.cli.lists.queue import QueuedList
from bridge.cli.lists.report import count_of, later_time, tell
from bridge.config import load_config
from bridge.settings import plain_number

_COUNTRY_AND_AREA = r"\+[0-9]{1,6}"
_WHOLE_NUMBER = r"\+(1[0-9]{10}|[2-9][0-9]{6,14})"  # E.164; North America has one length
_DIAL_OPTIONS = (
    *("agent", "carrier", "not_before", "expires_at", "time_zone", "retries", "retry_after_s"),
)
_LIST_OPTIONS = (
    *("out", "name", "dry_run", "region", "phone_column", "sheet", "encoding"),
    *("skip_faulty", "ring_duplicates"),
)


async def run(options: Namespace) -> None:
    _check_usage(options)
    config = load_config(config_path(options))
    async with connect(config, options.url) as api:
        list_name = options.list and (options.name or options.list.stem)
        if options.cancel:
            await _cancel(api, list_name, options.to)
        elif options.list:
            from bridge.cli.lists.command import run_list  # its libraries are slow to load

            await run_list(api, config, options, list_name, _described_dial(options))
        else:
            await _dial_one(api, options)


def _check_usage(options: Namespace) -> None:
    if bool(options.to) == bool(options.list):
        one = "a dial's id" if options.cancel else "a NUMBER"
        options.usage_error(f"give either {one} or --list FILE")
    if options.list and options.idempotency_key:
        options.usage_error("a list has its own keys; tell one round from another with --name")
    if options.cancel and options.dry_run:
        options.usage_error("--cancel has no --dry-run")
    for name in _LIST_OPTIONS:
        if getattr(options, name) and not options.list:
            options.usage_error(f"--{name.replace('_', '-')} needs --list")


def _described_dial(options: Namespace) -> dict[str, Any]:
    """The dial that the options describe, without its number."""
    if not all(re.match("[^=]+=", pair) for pair in options.param):
        raise CommandError("--param takes NAME=VALUE")
    dial = {name: getattr(options, name) for name in _DIAL_OPTIONS} | {"from": options.caller}
    dial["params"] = dict(pair.split("=", 1) for pair in options.param)
    return {name: value for name, value in dial.items() if value is not None}


async def _dial_one(api: Api, options: Namespace) -> None:
    to = _one_number(options.to)
    body, headers = _described_dial(options) | {"to": to}, {}
    if key := options.idempotency_key:
        if not key.isprintable():
            raise CommandError("--idempotency-key must be one line of text")
        headers["Idempotency-Key"] = key
    status, answer = await api.send("POST", "/api/calls", headers, json=body)
    if "id" not in answer:
        lacks_plus = status == 403 and not to.startswith(("+", "sip:"))
        hint = "; begin the number with + and its country code" if lacks_plus else ""
        verdict = "It may have been queued." if status == 503 else "Not dialled."
        raise CommandError(f"{verdict} {answer.get('error')}{hint}")
    print(answer["id"] if status == 201 else f"{answer['id']} (dialled before)", flush=True)
    try:
        dial = await api.ask("GET", f"/api/dials/{answer['id']}")
    except CommandError:  # it is queued, and an error would invite a second dial
        return
    if dial.get("end_reason") == "do_not_call":
        raise CommandError("Not dialled. The number is on the do-not-call list.")
    if at := later_time(dial.get("due_at")):
        tell(f"It waits until {at}.")


async def _cancel(api: Api, list_name: str | None, ids: list[str]) -> None:
    if list_name:
        if not await QueuedList(api, list_name).exists():
            raise CommandError(f'There is no list "{list_name}". Was it queued with a --name?')
        answers = [await api.ask("POST", "/api/dials/cancel", list=list_name)]
    else:
        answers = [await api.ask("POST", f"/api/dials/{quote(id, '')}/cancel") for id in ids]
    cancelled, calling = (sum(each[key] for each in answers) for key in ("cancelled", "calling"))
    going_on = f" {count_of(calling, 'call')} in progress will not be retried." if calling else ""
    print(f"Cancelled {count_of(cancelled, 'dial')}.{going_on}")


def _one_number(words: list[str]) -> str:
    """The shell splits a number that is typed with spaces, which is not the same as two numbers."""
    typed = " ".join(words)
    begins_one = re.fullmatch(_COUNTRY_AND_AREA, plain_number(words[0]))
    if len(words) > 1 and not (begins_one and re.fullmatch(_WHOLE_NUMBER, plain_number(typed))):
        raise CommandError(
            f'dial takes one number at a time; if "{typed}" is one, put it in quotes'
        )
    return typed
