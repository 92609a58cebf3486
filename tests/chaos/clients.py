"""The workload: a producer, a reader, a blocking reader and a group consumer on every node."""

import itertools
import random
import re
import threading
import time
from collections import Counter

import redis

from tests.chaos.history import NO_ID, AppendRecord, FinalState, History

STREAM, GROUP = "chaos", "workers"
# Longer than a node's quorum timeout, so that clients receive NOQUORUM and UNCERTAIN errors.
TIMEOUT_SECONDS = 4
PAUSE_SECONDS = 0.02


def parse_id(text):
    return tuple(map(int, text.split(b"-")))


def parse_entries(entries):
    return [
        (parse_id(entry_id), (int(fields[b"producer"]), int(fields[b"n"])))
        for entry_id, fields in entries
    ]


def read_final_state(node):
    with node.connect_redis() as client:
        entries, start = [], b"-"
        while page := client.xrange(STREAM, start, count=5000):
            entries += parse_entries(page)
            start = b"(" + page[-1][0]
        pending = client.xpending_range(STREAM, GROUP, "-", "+", len(entries) + 1)
        [group] = client.xinfo_groups(STREAM)
    return FinalState(
        entries,
        {parse_id(row["message_id"]) for row in pending},
        parse_id(group["last-delivered-id"]),
    )


class ClientWorkload:
    """A context manager that runs the client threads, for at most `seconds`."""

    def __init__(self, nodes, seed, seconds):
        self.history = History()
        self.errors = Counter()
        # Errors that no injected fault explains.
        self.unexpected_errors = []
        # When each node last acknowledged an entry.
        self.last_ack_times = dict.fromkeys(nodes, 0.0)
        self._max_observed_id = NO_ID
        self._lock = threading.Lock()
        self._deadline = time.monotonic() + seconds
        self._threads = [
            threading.Thread(
                target=self._run_steps, args=(node, create_step(node, rng)), daemon=True
            )
            for node in nodes
            for create_step in (
                self._create_producer,
                self._create_reader,
                self._create_blocking_reader,
                self._create_consumer,
            )
            for rng in [random.Random(f"{seed} {node.id} {create_step.__name__}")]
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._deadline = 0
        for thread in self._threads:
            thread.join()

    def _run_steps(self, node, run_step):
        with node.connect_redis(socket_timeout=TIMEOUT_SECONDS, socket_connect_timeout=1) as client:
            while time.monotonic() < self._deadline:
                try:
                    run_step(client)
                except Exception as error:
                    self._record_error(error)
                time.sleep(PAUSE_SECONDS)

    def _record_error(self, error):
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            kind = type(error).__name__
        elif match := re.search("NOQUORUM|UNCERTAIN", str(error)):
            kind = match[0]
        else:
            kind = "other"
            self.unexpected_errors.append(f"{type(error).__name__}: {error}")
        with self._lock:
            self.errors[kind] += 1

    def _record_observed_id(self, entry_id):
        with self._lock:
            self._max_observed_id = max(self._max_observed_id, entry_id)

    def _create_producer(self, node, rng):
        sequence_numbers = itertools.count()

        def run_step(client):
            batch = [
                AppendRecord((node.id, next(sequence_numbers)), self._max_observed_id)
                for _ in range(rng.randint(1, 8))
            ]
            self.history.appends.extend(batch)
            pipeline = client.pipeline(transaction=rng.random() < 0.2)
            for append in batch:
                body = rng.randbytes(rng.randrange(200))
                pipeline.xadd(STREAM, {"producer": node.id, "n": append.token[1], "body": body})
            for append, reply in zip(batch, pipeline.execute(raise_on_error=False), strict=True):
                if isinstance(reply, Exception):
                    append.is_rejected = str(reply).startswith("NOQUORUM")
                    self._record_error(reply)
                else:
                    append.id = parse_id(reply)
                    self._record_observed_id(append.id)
                    self.last_ack_times[node] = time.monotonic()

        return run_step

    def _create_reader(self, node, rng):
        def run_step(client):
            min_id = self._max_observed_id
            entries = client.xrevrange(STREAM, count=1)
            last_id = parse_id(entries[0][0]) if entries else NO_ID
            self.history.reads.append((min_id, last_id))
            self._record_observed_id(last_id)

        return run_step

    def _create_blocking_reader(self, node, rng):
        tail = []
        self.history.tails.append(tail)

        def run_step(client):
            after_id = "{}-{}".format(*(tail[-1][0] if tail else NO_ID))
            for _, entries in client.xread({STREAM: after_id}, count=500, block=500):
                tail.extend(parse_entries(entries))

        return run_step

    def _create_consumer(self, node, rng):
        def run_step(client):
            streams = client.xreadgroup(GROUP, f"worker-{node.id}", {STREAM: ">"}, 50, block=500)
            ids = [entry_id for _, entries in streams for entry_id, _ in entries]
            self.history.deliveries.extend(map(parse_id, ids))
            # Leave some entries pending, to check that the pending list survives too.
            if ids and rng.random() < 0.95:
                self.history.acks_sent.update(map(parse_id, ids))
                acked_count = client.xack(STREAM, GROUP, *ids)
                assert acked_count == len(ids), f"only {acked_count} of {ids} were pending"
                self.history.acks_confirmed.update(map(parse_id, ids))

        return run_step
