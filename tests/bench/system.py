"""The interface through which workloads use a system under test."""

import functools
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.bench.load import Step
from tests.bench.resp import BlockingConnection, encode_command, open_socket


def get_heap_bytes(pid):
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _get_process_cpu_seconds(pid):
    """Read the clock that clock_getcpuclockid(3) returns. /proc counts only 10 ms ticks."""
    return time.clock_gettime(~pid << 3 | 2)


class SystemUnderTest:
    name = ""
    # The node that receives writes, and a node that replicates them.
    address = replica_address = None
    tls = None
    # The commands that follow each pipeline of writes, if the system needs any for durability.
    wait_commands = ()
    # How long after the last write the system may start background work that the write has caused.
    background_delay_seconds = 0

    @functools.cached_property
    def wait_command(self):
        return b"".join(encode_command(*command) for command in self.wait_commands)

    def get_pids(self):
        raise NotImplementedError

    def open_socket(self):
        return open_socket(self.address, self.tls)

    def connect(self, address=None):
        return BlockingConnection(address or self.address, self.tls)

    def build_write_step(self, request, line_count, entries=0, ending=b"\r\n"):
        """Return the step for a pipeline of writes whose own replies have `line_count` lines."""
        if not self.wait_command:
            return Step(request, line_count, endings=(ending,), entries=entries)
        endings = (ending + b":1\r\n", ending + b":2\r\n")
        return Step(request + self.wait_command, line_count + 1, endings=endings, entries=entries)

    def clear(self):
        with self.connect() as connection:
            connection.call("FLUSHALL")

    def get_cpu_seconds(self):
        """Return the CPU time used so far, including children: Redis forks to rewrite its AOF."""
        seconds = 0.0
        for pid in self.get_pids():
            seconds += _get_process_cpu_seconds(pid) + sum(psutil.Process(pid).cpu_times()[2:4])
            for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                with suppress(OSError):  # The child has just exited.
                    seconds += _get_process_cpu_seconds(int(child_pid))
        return seconds

    def wait_until_settled(self):
        """Like `wait_until_idle`, but also for the background work that has yet to start."""
        time.sleep(self.background_delay_seconds)
        self.wait_until_idle(timeout=60, interval=0.3)

    def wait_until_idle(self, timeout=20, interval=0.2):
        """Wait for background work to end, so that it is not charged to the next system."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            before = self.get_cpu_seconds()
            time.sleep(interval)
            if self.get_cpu_seconds() - before < interval / 8:
                return
