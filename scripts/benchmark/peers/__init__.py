"""The other bridges. Each is installed on first use, into .peers/ at the project's root."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
HOME = HERE.parents[2] / ".peers"
NAMES = ("agents", "pipecat", "floor")


def command(name):
    words = {"agents": _agents, "pipecat": _pipecat}.get(name, _floor)()
    return shlex.join(map(str, words))


def _agents():
    if not (HOME / "node_modules/@openai/agents-extensions").exists():
        packages = ["ws", "zod", "@openai/agents", "@openai/agents-extensions"]
        subprocess.run(["npm", "install", "--silent", "--prefix", HOME, *packages], check=True)
    return ["node", shutil.copy(HERE / "agents_peer.mjs", HOME)]


def _pipecat():
    python = HOME / "pipecat/bin/python"
    if not python.with_name("uvicorn").exists():
        subprocess.run([sys.executable, "-m", "venv", HOME / "pipecat"], check=True)
        packages = ["pipecat-ai[openai,websocket]", "uvicorn[standard]"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return [python, HERE / "pipecat_peer.py"]


def _floor():
    return [sys.executable, HERE / "floor.py", "picows"]
