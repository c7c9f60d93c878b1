"""How many cores this process can keep busy."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def usable_cores(root: Path = Path("/")) -> int:
    """Those of its CPU affinity, or fewer under a cgroup's quota.

    A quota is rounded down: a group that exceeds it is paused, and every caller hears that.
    """
    return max(1, min([os.process_cpu_count() or 1, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """In whole cores, of this process's cgroup and of each above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # not Linux
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers:
            mount, files = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount, files = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            with contextlib.suppress(OSError):  # a container sees its own group as the top one
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota.isdecimal():  # no limit is "max" or -1
                    yield int(quota) // int(period)
