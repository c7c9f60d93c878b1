"""The real process, with the echo mind in the place of the models, so that it needs no extra."""

from bridge.echo.mind import Echo, MindError
from bridge.local import __main__ as process


def load(options, http):
    if options.voice == "missing":
        raise MindError("there is no such voice")
    return Echo()


if __name__ == "__main__":
    process._load, process.install_hint = load, lambda: None
    process.main()
