"""A pytest plugin that stalls nodes and the test process at random, to expose races in tests.

A busy machine does the same, but too rarely to debug.
"""

import ctypes
import os
import random
import signal
import threading
import time
from contextlib import suppress

from tests.support.cluster import open_clusters

# A call through PyDLL keeps the GIL, so it stalls every thread of this process.
_libc = ctypes.PyDLL(None)


def pytest_addoption(parser):
    parser.addoption(
        "--stall-ms",
        type=int,
        default=0,
        help="stall a random node or the test process, each time for up to this long",
    )


def pytest_collection_finish(session):
    if max_ms := session.config.getoption("--stall-ms"):
        threading.Thread(target=inject_stalls, args=(max_ms / 1000,), daemon=True).start()


def inject_stalls(max_seconds):
    generator = random.SystemRandom()
    while True:
        time.sleep(generator.uniform(0, max_seconds))
        nodes = [node for cluster in open_clusters for node in cluster.get_live_nodes()]
        stall_seconds = generator.uniform(0, max_seconds)
        if node := generator.choice([*nodes, None]):
            stall_node(node, stall_seconds)
        elif nodes:
            _libc.usleep(int(stall_seconds * 1e6))


def stall_node(node, seconds):
    process = node.process
    if process is None or node.launcher:
        return
    with suppress(ProcessLookupError):
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(seconds)
        if not node.is_paused:  # The test may have paused it meanwhile.
            os.kill(process.pid, signal.SIGCONT)
