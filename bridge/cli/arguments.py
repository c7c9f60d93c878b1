"""What each command takes. It imports nothing heavy, so that help comes at once."""

import argparse
import re
from fractions import Fraction
from pathlib import Path

DEFAULT_CONFIG = Path("callbridge.toml")
_URL_HELP = "the bridge's address; default: the config's host and port"


def parse(arguments: list[str]) -> argparse.Namespace:
    options, unknown = _parser().parse_known_args(arguments or ["--help"])
    if unknown:  # with the usage of the command, which shows what it does take
        options.usage_error(f"unrecognized arguments: {' '.join(unknown)}")
    return options


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # it would double the time of --help

        print(f"callbridge {version('callbridge')}")
        parser.exit()


def _address(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError("must start with http:// or https://")
    return text.rstrip("/")


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= 1000):
        raise argparse.ArgumentTypeError("must be a whole number from 1 to 1000")
    return int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) <= 65535):
        raise argparse.ArgumentTypeError("must be a whole number from 0 to 65535")
    return int(text)


def _share(text: str) -> Fraction:
    """0.8 or 1 could be a share or a percentage, so neither is taken without its sign."""
    found = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(%?)", text)
    if not found or not (0 if found[2] else 1) < Fraction(found[1]) <= 100:
        raise argparse.ArgumentTypeError("must be a percentage above 0, such as 80%")
    return Fraction(found[1]) / 100


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "callbridge", description="Puts a realtime speech model on a phone number."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, *, config: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.set_defaults(usage_error=sub.error)
        if config:
            sub.add_argument(
                "-c", "--config", type=Path, metavar="FILE", help=f"default: {DEFAULT_CONFIG}"
            )
        return sub

    demo = command("demo", "run one whole call, with no key and no network", config=False)
    demo.add_argument("--out", type=Path, default=Path("demo.wav"), help="default: demo.wav")
    demo.add_argument(
        "--local", action="store_true", help="ask the local voice agent; downloads 0.9 GB once"
    )

    init = command("init", "write a config to start from")
    start = init.add_mutually_exclusive_group()
    start.add_argument("--provider", default="echo", help="default: echo, which needs no key")
    start.add_argument("--example", metavar="NAME", help="a shipped config, such as clinic")
    init.add_argument("--carrier", help="the line, such as telnyx or sip; default: twilio")
    init.add_argument("--public-url", metavar="URL", help="where carriers reach this server")

    check = command("check", "test a config, and open a session with each of its models")
    depth = check.add_mutually_exclusive_group()
    depth.add_argument("--offline", action="store_true", help="open no session")
    depth.add_argument(
        "--call", action="store_true", help="also hold a short call with each model; it is billed"
    )
    check.add_argument(
        "--save-wire",
        type=Path,
        metavar="FILE",
        help="with --call: write the models' messages, without secrets or audio",
    )

    test = command("test", "hold the calls of a cases file with the agents' models; it is billed")
    test.add_argument(
        "cases",
        type=Path,
        nargs="?",
        default=Path("cases.toml"),
        metavar="CASES",
        help="default: cases.toml; a callbridge.toml beside it is the default config",
    )
    test.add_argument("-k", "--only", metavar="TEXT", help="only the cases with this in their name")
    test.add_argument(
        "--repeat", type=_count, default=1, metavar="N", help="calls for each case; default: 1"
    )
    test.add_argument(
        "--pass-rate",
        type=_share,
        default=Fraction(1),
        metavar="PERCENT",
        help="how many of a case's calls must pass; default: 100%%",
    )
    test.add_argument(
        "-j", "--jobs", type=_count, default=4, metavar="N", help="calls at once; default: 4"
    )
    test.add_argument("--junit", type=Path, metavar="FILE", help="write the results as JUnit XML")
    test.add_argument("-v", "--verbose", action="store_true", help="show calls that pass too")

    serve = command("serve", "run the bridge; with no config, the echo agent on loopback")
    serve.add_argument("--port", type=_port, help="default: server.port, or 8080; 0 is any")
    serve.add_argument("--worker", nargs=5, help=argparse.SUPPRESS)  # a supervisor's, for `Worker`

    call = command("call", "ring a running bridge and play it recordings")
    call.add_argument("speech", type=Path, nargs="*", metavar="WAV", help="one for each turn")
    call.add_argument("--carrier", help="the carrier to ring as; default: the config's first")
    call.add_argument("--url", type=_address, help=_URL_HELP)
    call.add_argument("--to", metavar="NUMBER", help="the number dialled, which picks the agent")
    call.add_argument("--from", dest="caller", default="+12025550100", metavar="NUMBER")
    call.add_argument("--keys", default="", help="keys to press after the last recording")
    call.add_argument("--interrupt", action="store_true", help="speak while the agent does")
    call.add_argument("--out", type=Path, help="write the call as a stereo WAV")

    dial = command("dial", "have a running bridge call a number, or everyone in a spreadsheet")
    dial.add_argument("to", nargs="*", metavar="NUMBER", help="with + and its country code")
    dial.add_argument("--from", dest="caller", metavar="NUMBER", help="default: outbound.from")
    dial.add_argument("--agent", help="default: the one that answers the --from number")
    dial.add_argument("--carrier", help="default: outbound.carrier, or the only one")
    dial.add_argument("--param", action="append", default=[], metavar="NAME=VALUE")
    dial.add_argument("--idempotency-key", metavar="KEY", help="a repeat with it does not dial")
    dial.add_argument("--not-before", metavar="TIME", help="such as 2027-02-01T09:00")
    dial.add_argument("--expires-at", metavar="TIME", help="no attempt begins later")
    dial.add_argument("--time-zone", metavar="ZONE", help="theirs; default: outbound.time_zone")
    dial.add_argument("--retries", type=int, metavar="N", help="after busy or no answer")
    dial.add_argument("--retry-after-s", type=float, metavar="SECONDS", help="between attempts")
    dial.add_argument(
        "--cancel", action="store_true", help="cancel the --list, or the id given for NUMBER"
    )
    dial.add_argument("--url", type=_address, help=_URL_HELP)
    listed = dial.add_argument_group("lists").add_argument
    listed("--list", type=Path, metavar="FILE", help="a CSV file or a workbook, with headings")
    listed("--out", type=Path, metavar="FILE", help=".csv or .xlsx; default: LIST-results.csv")
    listed("--name", help="nobody is rung twice under one name; default: the file's")
    listed("--dry-run", action="store_true", help="check every row, and show what would happen")
    listed("--region", metavar="US", help="of national numbers; default: the --from number's")
    listed("--phone-column", metavar="HEADING", help="if it is not clear")
    listed("--sheet", help="if the workbook has several")
    listed("--encoding", help="of a CSV file, such as cp1252; default: detected")
    listed("--skip-faulty", action="store_true", help="ring the other rows all the same")
    listed("--ring-duplicates", action="store_true", help="ring a number for each of its rows")

    calls = command("calls", "list, show, count, export or delete the records of calls")
    actions = ("list", "show", "stats", "export", "delete")
    calls.add_argument("action", nargs="?", choices=actions, default="list", help="default: list")
    calls.add_argument("id", nargs="?", help="the call to show or delete")
    calls.add_argument("--search", dest="q", metavar="WORDS", help="words, or part of a number")
    calls.add_argument("--number", help="only the calls with this caller or callee")
    calls.add_argument("--agent")
    calls.add_argument("--state", help="live, past, ended or interrupted")
    calls.add_argument("--end-reason", metavar="REASON")
    calls.add_argument("--refusal", metavar="WHY", help="callers turned away, such as for: full")
    calls.add_argument("--failed-tool", metavar="NAME")
    calls.add_argument("--outcome", metavar="FIELD:VALUE", help="of a review")
    calls.add_argument("--having", help="barge_ins, false_pauses, failed_tools, messages or cost")
    calls.add_argument("--min-delay-ms", metavar="MS", help="with a reply at least this slow")
    calls.add_argument("--min-cost-usd", metavar="USD")
    calls.add_argument("--time-zone", metavar="ZONE", help="of times and periods; default: UTC")
    calls.add_argument("--since", metavar="TIME", help="such as 2027-01-31 or yesterday")
    calls.add_argument("--until", metavar="TIME", help="up to this, and not including it")
    calls.add_argument("--limit", type=int, help="default: 50 in a list, all in an export")
    calls.add_argument(
        "--format", choices=("text", "csv", "jsonl"), help="default: text; csv for an export"
    )

    tool = command("tool", "run one of an agent's tools, with no model")
    tool.add_argument("name")
    tool.add_argument("arguments", nargs="?", default="{}", help="a JSON object")
    tool.add_argument("--agent", help="default: the first that has this tool")
    tool.add_argument("--digits", help="stands for what the caller keys in privately")
    return parser
