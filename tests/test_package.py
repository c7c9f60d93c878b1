"""What the distribution declares is what it uses."""

import subprocess
import sys
from importlib.metadata import version

import pytest

from bridge.cli.arguments import parse
from tests.support import ROOT


def test_it_imports_what_it_declares_and_declares_what_it_imports():
    options = ["--optional-dependencies-dev-groups", "bench,dev,train", "--no-ansi"]
    command = [sys.executable, "-m", "deptry", "bridge", "configs", *options]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        parse(["--version"])
    assert capsys.readouterr().out == f"callbridge {version('callbridge')}\n"
