"""The real process, with stand-ins in the place of the models, so that it needs no extra."""

import os

from bridge.audio.clips import shipped_clip
from bridge.echo.responder import Echo, ResponderError
from bridge.local import __main__ as process
from bridge.local.options import CHAT_KEY_VARIABLE
from bridge.local.remote_chat import RemoteChat
from bridge.local.responder import LocalResponder


def load(options, http):
    if options.voice == "missing":
        raise ResponderError("there is no such voice")
    if options.chat_url:
        chat = RemoteChat(http, options.chat_url, os.environ[CHAT_KEY_VARIABLE], options.name)
        return LocalResponder(str, chat, lambda _: shipped_clip("goodbye"))
    return Echo()


if __name__ == "__main__":
    process._load, process.install_hint = load, lambda: None
    process.main()
