"""What several commands share."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from bridge.cli import CommandError
from bridge.cli.arguments import DEFAULT_CONFIG
from bridge.config import Config, builtin_config, load_config
from bridge.settings import lookalike


def config_path(options: Namespace) -> Path:
    path: Path = options.config or DEFAULT_CONFIG
    return path


def has_config(options: Namespace) -> bool:
    """A misnamed one counts, so that it is reported and the echo agent does not take its calls."""
    return bool(options.config or DEFAULT_CONFIG.exists() or lookalike(DEFAULT_CONFIG))


def config_or_builtin(options: Namespace, **server: Any) -> Config:
    """`server` holds settings for the built-in config alone."""
    if has_config(options):
        return load_config(config_path(options))
    return builtin_config(keeps_records=True, **server)


def check_writable(path: Path) -> None:
    """So that a bad path is reported before the call, whose result would be lost."""
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
