"""A `callbridge` command beside the bridge, timed from one line that it prints to the next."""

import asyncio
import os
import re
import sys
from pathlib import Path
from time import perf_counter as now

import psutil

DEADLINE_S = 300


def peak_mb(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000


class Command:
    @classmethod
    async def start(cls, bridge, *words):
        command = cls()
        command.bridge, command.before = bridge, (now(), 0, bridge.cpu_s())
        command.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-u", "-m", "bridge", *map(str, words)),
            *("--config", bridge.folder / "bridge.toml"),
            env=os.environ | {"SSL_CERT_FILE": str(bridge.folder / "ca.pem")},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        bridge.stack.push_async_callback(command.stop)
        command.watched = psutil.Process(command.process.pid)
        command.watched.cpu_affinity(bridge.process.cpu_affinity())
        return command

    async def until(self, pattern):
        """What it has cost since the last such line. The peak is that since its start."""
        line = last = ""
        async with asyncio.timeout(DEADLINE_S):
            while not re.search(pattern, line):
                last, line = line, (await self.process.stdout.readline()).decode()
                if not line:
                    raise SystemExit(f"the command ended early: {last}")
        before = self.before
        self.before = now(), sum(self.watched.cpu_times()[:2]), self.bridge.cpu_s()
        spent = (round(new - old, 2) for old, new in zip(before, self.before, strict=True))
        figures = dict(zip(("wall_s", "command_cpu_s", "bridge_cpu_s"), spent, strict=True))
        return figures | {
            "command_peak_mb": round(peak_mb(self.process.pid)),
            "bridge_peak_mb": round(peak_mb(self.bridge.process.pid)),
        }

    async def stop(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()
