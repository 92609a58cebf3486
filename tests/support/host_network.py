"""Keeps the browser tests and the Docker tests from running at the same time.

Docker adds and removes network interfaces of the host. Chromium then fails the requests that are
waiting for a connection with ERR_NETWORK_CHANGED, even those to a loopback address.
"""

import fcntl
import tempfile
from contextlib import contextmanager


@contextmanager
def lock_host_network():
    """Wait until no other test process on this machine holds the lock, and hold it."""
    with open(f"{tempfile.gettempdir()}/tidelog-test-host-network.lock", "a") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            # Closing would not release it while a forked process shares the descriptor.
            fcntl.flock(lock_file, fcntl.LOCK_UN)
