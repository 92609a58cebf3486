"""The interface between a replica and its environment. The simulation supplies a fake one."""

from collections.abc import Callable
from random import Random
from typing import Protocol, TypeVar

from mypy_extensions import mypyc_attr

from tidelog_node.transport.link_handler import LinkHandler
from tidelog_node.wal.disk import Disk

Result = TypeVar("Result")


class TimerHandle(Protocol):
    """The result of `Host.call_later`."""

    def cancel(self) -> None: ...


@mypyc_attr(allow_interpreted_subclasses=True)
class Host:
    """Runs callbacks on one thread. An exception from a callback or a job stops the node.

    It is a base class so that compiled calls are direct.
    """

    def __init__(self, disk: Disk, random: Random) -> None:
        self.disk = disk
        self.random = random

    def read_wall_ms(self) -> int:
        raise NotImplementedError

    def read_monotonic_ms(self) -> int:
        raise NotImplementedError

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Run `callback` after the input that has already arrived."""
        raise NotImplementedError

    def call_later(self, delay_ms: int, callback: Callable[[], None]) -> TimerHandle:
        raise NotImplementedError

    def run_job(self, job: Callable[[], Result], on_done: Callable[[Result], None]) -> None:
        """Run `job` on a worker thread, then pass its result to `on_done`."""
        raise NotImplementedError

    def sync_log(self, job: Callable[[], None], on_done: Callable[[], None]) -> None:
        """Like `run_job`, but both `job` and `on_done` may run before this method returns."""
        raise NotImplementedError

    def dial(self, address: str, handler: LinkHandler | None = None) -> None:
        """Connect to `address`, unless already connecting.

        Success calls `on_link_opened` of `handler`, which is the replica's by default.
        """
        raise NotImplementedError
