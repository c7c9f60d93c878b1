"""The `callbridge` command as a process of its own."""

import asyncio
import contextlib
import json
import os
import sys

import tomli_w

from tests.support import ROOT, until


def write_config(path, tables):
    path.write_text(tomli_w.dumps(tables))
    return path


@contextlib.asynccontextmanager
async def running(*command, **options):
    process = await asyncio.create_subprocess_exec(*map(str, command), **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


def callbridge(folder, *arguments, prelude="", **options):
    """`prelude` is Python to run first, in that process."""
    environment = {k: v for k, v in os.environ.items() if not k.endswith(("_API_KEY", "_TOKEN"))}
    environment["PYTHONPATH"] = str(ROOT)
    program = ("-c", f"{prelude}\nimport bridge.__main__") if prelude else ("-m", "bridge")
    return running(sys.executable, *program, *arguments, cwd=folder, env=environment, **options)


async def run(folder, *arguments):
    """Returns the exit code and all that was printed."""
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
    async with callbridge(folder, *arguments, **pipes) as process:
        output = (await process.communicate())[0].decode()
    assert "Traceback" not in output
    return process.returncode, output


class Node:
    """A `callbridge serve`, once it listens."""

    @classmethod
    @contextlib.asynccontextmanager
    async def serving(cls, config_path, *more, prelude=""):
        node = cls()
        node.log_path = config_path.with_suffix(".log")
        with node.log_path.open("wb") as log:
            arguments = ("serve", "--config", config_path, *more)
            options = {"stderr": log, "prelude": prelude}
            async with callbridge(config_path.parent, *arguments, **options) as node.process:
                node.local_url = (await node.logged("listening"))["url"]
                yield node

    @property
    def log(self):
        return [json.loads(line) for line in self.log_path.read_text().split("\n")[:-1]]

    @property
    def workers(self):
        """The id of each worker's latest process, by its number."""
        events = ("worker is ready", "worker is back")
        return {line["worker"]: line["pid"] for line in self.log if line["event"] in events}

    async def logged(self, start):
        found = await until(lambda: [x for x in self.log if x["event"].startswith(start)], 60)
        return found[0]
