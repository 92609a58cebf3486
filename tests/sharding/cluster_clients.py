"""Stock Redis Cluster clients behind one interface, and a worker that runs a queue on any of them.

`call` returns a reply with RESP2's shapes, and raises `OutageError` for the errors that a program
must expect while a node fails. Any other error fails the test.
"""

import asyncio
import itertools
import json
import subprocess
import threading
import time
from contextlib import closing, suppress

import glide
import redis
from redis.cluster import ClusterNode, RedisCluster

from tests.support.cluster import HOST, wait_until
from tests.support.redis import require_program

GROUP = "workers"
# Leaves most of the CPU to the nodes.
_JOB_INTERVAL_SECONDS = 0.01
# A blocked read lasts as long as a test.
_TIMEOUT_SECONDS = 300


class OutageError(Exception):
    """The command failed because a node was down, and may have run."""


def build_group_read(consumer, key, after_id, options):
    return ["XREADGROUP", "GROUP", GROUP, consumer, *options, "STREAMS", key, after_id]


class RedisPyClient:
    def __init__(self, ports):
        nodes = [ClusterNode(HOST, port) for port in ports]
        self._client = RedisCluster(
            startup_nodes=nodes, decode_responses=True, protocol=2, socket_timeout=_TIMEOUT_SECONDS
        )

    def call(self, *args):
        try:
            return self._client.execute_command(*args)
        except (redis.ConnectionError, redis.TimeoutError, redis.exceptions.ClusterError) as error:
            raise OutageError(error) from error
        except redis.ResponseError as error:
            if str(error).startswith("UNCERTAIN"):
                raise OutageError(error) from error
            raise

    def read_group(self, consumer, key, after_id, options=()):
        reply = self.call(*build_group_read(consumer, key, after_id, options))
        return [entry_id for _, entries in reply for entry_id, _ in entries]

    def close(self):
        self._client.close()


class GlideClient:
    def __init__(self, ports):
        self._runner = asyncio.Runner()
        addresses = [glide.NodeAddress(HOST, port) for port in ports]
        advanced_config = glide.AdvancedGlideClusterClientConfiguration(connection_timeout=10_000)
        config = glide.GlideClusterClientConfiguration(
            addresses, request_timeout=10_000, advanced_config=advanced_config
        )
        self._client = self._runner.run(glide.GlideClusterClient.create(config))

    def call(self, *args):
        try:
            reply = self._runner.run(self._client.custom_command(list(args)))
        except (glide.ConnectionError, glide.TimeoutError) as error:
            raise OutageError(error) from error
        except glide.RequestError as error:
            if any(text in str(error) for text in ("UNCERTAIN", "ClusterDown", "Connection")):
                raise OutageError(error) from error
            raise
        return reply.decode() if isinstance(reply, bytes) else reply

    def read_group(self, consumer, key, after_id, options=()):
        reply = self.call(*build_group_read(consumer, key, after_id, options))
        return [entry_id.decode() for entries in (reply or {}).values() for entry_id in entries]

    def close(self):
        self._runner.run(self._client.close())
        self._runner.close()


class RedisCliClient:
    """Runs `redis-cli -c` for each command, and starts at another node after an outage."""

    def __init__(self, ports):
        self._program = require_program("redis-cli")
        self._ports = itertools.cycle(ports)
        self._port = next(self._ports)

    def call(self, *args):
        command = [self._program, "-c", "-2", "--json", "-p", str(self._port), *args]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        if result.returncode or result.stdout.startswith(
            ('error:"UNCERTAIN', 'error:"CLUSTERDOWN')
        ):
            self._port = next(self._ports)
            raise OutageError(result.stdout + result.stderr)
        assert not result.stdout.startswith("error:"), result.stdout
        return json.loads(result.stdout)

    def read_group(self, consumer, key, after_id, options=()):
        reply = self.call(*build_group_read(consumer, key, after_id, options))
        return [entry_id for _, entries in reply or [] for entry_id, _ in entries]

    def close(self):
        pass


class QueueWorker(threading.Thread):
    """Appends a job to each stream in turn, and reads and acknowledges the stream's new jobs."""

    def __init__(self, client_class, ports, keys):
        super().__init__(name=client_class.__name__, daemon=True)
        # The jobs whose XADD succeeded, and those that it received, by key and entry ID.
        self.appended_jobs = {}
        self.received_jobs = set()
        self._client_class = client_class
        self._ports = ports
        self._keys = keys
        self._acknowledged_jobs = set()
        self._successes_by_key = dict.fromkeys(keys, 0)
        self._is_stopping = False
        self._error = None

    def run(self):
        try:
            with closing(self._client_class(self._ports)) as client:
                self._process_jobs(client)
        except BaseException as error:
            self._error = error

    def wait_for_progress(self):
        """Wait until it has begun and finished another job on every stream."""
        counts = dict(self._successes_by_key)

        def has_progressed():
            self._raise_error()
            return all(self._successes_by_key[key] > counts[key] + 1 for key in self._keys)

        wait_until(has_progressed, timeout=60)

    def request_stop(self):
        self._is_stopping = True

    def wait_until_stopped(self):
        self.join(60)
        self._raise_error()
        assert not self.is_alive()

    def _raise_error(self):
        if self._error is not None:
            raise self._error

    def _process_jobs(self, client):
        job_count = 0
        while not self._is_stopping:
            for key in self._keys:
                job_count += 1
                with suppress(OutageError):
                    self._process_job(client, key, f"{self.name}-{job_count}")
                    self._successes_by_key[key] += 1
                time.sleep(_JOB_INTERVAL_SECONDS)
        # A lost reply leaves entries pending.
        unsettled_keys = list(self._keys)
        while unsettled_keys:
            with suppress(OutageError):
                self._consume(client, unsettled_keys[-1], "0")
                unsettled_keys.pop()

    def _process_job(self, client, key, job):
        self.appended_jobs[key, client.call("XADD", key, "*", "job", job)] = job
        self._consume(client, key, ">")

    def _consume(self, client, key, after_id):
        entry_ids = client.read_group(self.name, key, after_id)
        jobs = {(key, entry_id) for entry_id in entry_ids}
        assert not jobs & self._acknowledged_jobs, "an acknowledged job was delivered again"
        self.received_jobs |= jobs
        if jobs:
            client.call("XACK", key, GROUP, *entry_ids)
            self._acknowledged_jobs |= jobs
