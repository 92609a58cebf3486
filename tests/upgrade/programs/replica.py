"""Runs in the released build: one state machine, driven by pickled calls on standard input.

Usage: replica.py DIRECTORY. Its imports must keep the released build's names.
"""

import pickle
import sys
from pathlib import Path

from librt.strings import BytesWriter

from tests.support.machine import LocalMachine, plain
from tidelog_node.streams import table
from tidelog_node.streams.bodies import encode_body
from tidelog_node.streams.codec import decode_requests, encode_request
from tidelog_node.streams.commands import once
from tidelog_node.streams.commands.append import AppendRun
from tidelog_node.streams.commands.transaction import transaction
from tidelog_node.streams.replies import WOULD_BLOCK, CommandError


def encode_to_bytes(request):
    writer = BytesWriter()
    encode_request(request, writer)
    return writer.getvalue()


def parse_writes(db, commands):
    requests = []
    for args in commands:
        try:
            requests.append(table.parse(db, args))
        except CommandError:
            continue
    return [request for request in requests if request.writes]


class Replica:
    def __init__(self, directory):
        self._machine = LocalMachine(directory)

    def execute(self, db, args):
        """Return the command's log encoding (None unless it is logged) and its reply."""
        try:
            request = table.parse(db, args)
        except CommandError as error:
            return None, plain(error)
        data = encode_to_bytes(request) if request.writes else None
        reply = self._machine.submit(request)
        return data, "WOULD_BLOCK" if reply is WOULD_BLOCK else plain(reply)

    def execute_chunked_read(self, db, args):
        """Run an XREADGROUP in several log entries. Return each one's encoding and digest."""
        request = table.parse(db, args)
        assert request.allow_parts()
        chunks = []
        while request is not None:
            data, reply = encode_to_bytes(request), self._machine.submit(request)
            chunks.append((data, self.get_digest()))
            request = getattr(reply, "sequel", None)
        return chunks

    def apply(self, data):
        [request] = decode_requests(data, 0)
        return plain(self._machine.submit(request))

    def encode_transaction(self, db, commands):
        return encode_to_bytes(transaction(db, parse_writes(db, commands)))

    def encode_session_start(self):
        return encode_to_bytes(once.open_session())

    def encode_session_batch(self, db, session_id, sequence, commands):
        steps = parse_writes(db, commands)
        return encode_to_bytes(once.once(db, session_id, sequence, max(sequence - 3, 0), steps))

    def encode_append_batch(self, db, options, keys):
        batch = AppendRun(db, options)
        for key in keys:
            batch.add(key, encode_body([b"key", key], 0))
        return encode_to_bytes(batch)

    def tick(self, now_ms, no_space):
        """Apply one empty log entry, and return the time of the next timer."""
        self._machine.now_ms, self._machine.no_space = now_ms, no_space
        self._machine.tick()
        return self._machine.machine.next_due_ms()

    def get_digest(self):
        return self._machine.digest()


def main():
    replica = Replica(Path(sys.argv[1]))
    while sys.stdin.buffer.peek():
        method, args = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(replica, method)(*args), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
