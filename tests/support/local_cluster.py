"""Runs `tidelog up` as a subprocess."""

import contextlib
import random
import re
import subprocess

import psutil

from tests.support.cluster import HOST, TIDELOG_COMMAND, build_environment, claim_port


def find_free_port_range(node_count=3):
    """Return a --port value for which all ports of `node_count` nodes are free."""
    offsets = [base + node for base in (0, 1000, 2000, 3000, 20_000) for node in range(node_count)]
    while True:
        # Keep the Sentinel ports, which are 20,000 higher, below the ephemeral range.
        first = random.SystemRandom().randrange(10_000, 12_700)
        if all(claim_port(first + offset) for offset in offsets):
            return first


@contextlib.contextmanager
def run_up(data, port, *options, env=None):
    """Yield the `up` process, its banner, and its nodes' processes."""
    command = [*TIDELOG_COMMAND, *map(str, ["up", "--data", data, "--port", port, *options])]
    with subprocess.Popen(
        command, env=build_environment(env), stdout=subprocess.PIPE, text=True
    ) as up:
        try:
            banner = ""
            while "Ctrl-C" not in banner:
                banner += (line := up.stdout.readline())
                assert line, banner
            pids = re.findall(rf"^[ \d]+ (\d+) +{HOST}:", banner, re.MULTILINE)
            yield up, banner, [psutil.Process(int(pid)) for pid in pids]
        finally:
            up.kill()
