"""`python -m bridge.local`: the process that holds the models."""

import asyncio
import os
import socket
import sys
from argparse import Namespace

import aiohttp

from bridge import logs, output
from bridge.echo.responder import ResponderError
from bridge.echo.server import serving
from bridge.local.dialogue import Chat
from bridge.local.options import CHAT_KEY_VARIABLE, KEY_VARIABLE, install_hint, parser
from bridge.local.process import Parent
from bridge.local.remote_chat import RemoteChat
from bridge.local.responder import LocalResponder
from bridge.settings import is_loopback
from bridge.wire.outgoing import new_http_client
from bridge.wire.resolver import family_of


def _load(options: Namespace, http: aiohttp.ClientSession) -> LocalResponder:
    from bridge.local.recogniser import Recogniser
    from bridge.local.voice import Voice

    chat: Chat
    recogniser = Recogniser(options.transcriber, options.threads)
    voice = Voice(options.voice, options.threads)
    voice("Ready.")  # the first use is slow, so no caller gets it
    if options.chat_url:
        key = os.environ.get(CHAT_KEY_VARIABLE, "").strip()
        chat = RemoteChat(http, options.chat_url, key, options.name)
    else:
        from bridge.local.chat import BuiltInChat

        chat = BuiltInChat(options.name, options.threads)
    return LocalResponder(recogniser, chat, voice)


def _listen(host: str, port: int, key: str) -> socket.socket:
    if not key and not is_loopback(host):
        raise ResponderError(f"set {KEY_VARIABLE} to listen on {host}")
    try:
        return socket.create_server((host, port), family=family_of(host))
    except (OSError, OverflowError) as error:
        raise ResponderError(f"cannot listen on {host}:{port}: {error}") from None


async def _serve(options: Namespace, parent: Parent | None) -> None:
    if hint := install_hint():
        raise ResponderError(f"the local model {hint}")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    listener = parent.listener if parent else _listen(options.host, options.port, key)
    async with new_http_client() as http:
        try:
            responder = _load(options, http)
        except ResponderError:
            raise
        except Exception as error:  # each library has its own for a file that it cannot use
            raise ResponderError(f"cannot load the models: {error!r}") from None
        async with serving(responder, listener, key) as url:
            if parent:
                parent.report()
            else:
                print(f"Listening on {url}", flush=True)
            await asyncio.Event().wait()


def main() -> None:
    options = parser().parse_args()
    parent = Parent(*options.inherit) if options.inherit else None
    output.make_non_blocking()
    logs.configure("warning")
    try:
        asyncio.run(_serve(options, parent))
    except ResponderError as error:
        if parent:
            parent.report(str(error))
        sys.exit(1 if parent else str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
