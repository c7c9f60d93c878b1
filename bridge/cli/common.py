"""What several commands share."""

from argparse import Namespace
from pathlib import Path

from bridge.cli import DEFAULT_CONFIG, CommandError
from bridge.config import Config, builtin_config, load_config


def config_path(options: Namespace) -> Path:
    path: Path = options.config or DEFAULT_CONFIG
    return path


def config_or_builtin(options: Namespace) -> Config:
    if options.config is None and not DEFAULT_CONFIG.exists():
        return builtin_config()
    return load_config(config_path(options))


def check_writable(path: Path) -> None:
    """Before a call, and not after it."""
    try:
        existed = path.exists()
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
