"""This process's place among the workers of its node."""

from pathlib import Path


def process_name(node: str, worker: int) -> str:
    """How records and peers know a process. The first worker has its node's name."""
    return f"{node}.{worker}" if worker else node


def split_name(process: str) -> tuple[str, int]:
    """The node and the worker."""
    node, _, worker = process.partition(".")
    return node, int(worker or 0)


class Machine:
    """A lone process, which has no siblings. A worker has a subclass.

    No method waits, so each may be asked while a call is being admitted.
    """

    worker = 0
    worker_count = 1

    def __init__(self, node: str) -> None:
        self.node = node

    @property
    def name(self) -> str:
        return process_name(self.node, self.worker)

    def socket_path(self, worker: int) -> Path:
        """Where that worker listens for its siblings. Only this user can reach it."""
        raise LookupError("a lone process has no siblings")

    def loads(self) -> dict[int, int]:
        """The calls of each worker that would take another, this one included."""
        return {}
