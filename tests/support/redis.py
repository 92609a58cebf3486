"""Real Redis servers on free loopback ports, to compare with and to import from."""

import shutil
import subprocess
from pathlib import Path

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.cluster import HOST, allocate_ports, wait_until

# Redis 8.8, the reference for behaviour.
ORACLE = "redis-oracle"


def require_program(program):
    """Return the path of `program`. Skip the test if it is not on PATH."""
    return shutil.which(program) or pytest.skip(f"{program} is not on PATH")


class RedisServer:
    """A context manager that starts a server without persistence, and kills it on exit."""

    def __init__(self, path, program="redis-server", options=()):
        self.path = Path(path)
        self.host = HOST
        [self.port] = allocate_ports(1)
        self.url = f"redis://{self.host}:{self.port}"
        settings = ["--bind", HOST, "--port", self.port, "--save", "", "--dir", self.path]
        self._command = [
            str(argument) for argument in [require_program(program), *settings, *options]
        ]
        self.process = None

    def __enter__(self):
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / "redis.log").open("ab") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        try:
            wait_until(self._is_responding)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def connect_redis(self, **options):
        """Return a redis-py client that never retries."""
        defaults = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 30}
        return redis.Redis(self.host, self.port, **defaults | options)

    def _is_responding(self):
        assert self.process.poll() is None, (self.path / "redis.log").read_text()
        try:
            with self.connect_redis() as client:
                return client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False
