import json
import subprocess
import sys

from tests.support import ROOT

CRASH = """
import logging, structlog
from bridge import logs

def read_birthday():
    int("born on Walpurgis night".upper())

logs.configure()
for log in (structlog.get_logger(), logging.getLogger("a.library")):
    try:
        read_birthday()
    except ValueError:
        log.exception("it failed")
"""


def test_an_exception_is_logged_with_its_stack_and_without_its_message():
    run = subprocess.run([sys.executable, "-c", CRASH], cwd=ROOT, capture_output=True, text=True)
    ours, theirs = (json.loads(line)["exception"] for line in run.stderr.splitlines())
    assert ours == theirs and "read_birthday" in ours and ours.endswith("ValueError")
    assert "WALPURGIS" not in run.stderr


def test_text_that_is_not_utf_8_is_logged_too():
    program = "from bridge import logs; logs.configure(); import structlog; "
    program += "structlog.get_logger().error('cannot read', path='caf\\udce9')"
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert json.loads(run.stderr)["path"] == "caf\udce9"
