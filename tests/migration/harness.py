"""A source Redis and a target Tidelog for the import tests."""

from contextlib import contextmanager

from tests.support.cluster import run_cli
from tests.support.redis import RedisServer
from tests.support.reply_normalization import normalize_reply
from tests.support.resp_client import RespClient, split_command
from tidelog_node.migration.connection import RedisConnection
from tidelog_node.migration.importer import Migration

# The read-only user of docs/migration.md.
READER_RULES = "+@read +info +select +multi +exec"
# Both servers must give the same replies to these, for the fields that the source has.
COMPARISON_COMMANDS = ["XINFO STREAM {} FULL COUNT 0", "PTTL {}"]


@contextmanager
def start_source_server(path, program):
    with RedisServer(path, program, ["--databases", 32]) as server:
        with RespClient(server.port) as connection:
            assert connection.call(f"ACL SETUSER reader on >secret ~* {READER_RULES}") == "+OK"
        yield server


class ImportHarness:
    """A source Redis and a target Tidelog node, with a connection to each."""

    def __init__(self, source_port, target_port):
        self.type_names = ["stream"]
        self.source_url = f"redis://reader:secret@127.0.0.1:{source_port}"
        self.target_url = f"redis://127.0.0.1:{target_port}"
        self.source = RespClient(source_port)
        self.target = RespClient(target_port)
        self.write("FLUSHALL")

    def close(self):
        self.source.close()
        self.target.close()

    def write(self, *commands):
        self.source.send(*commands)
        for command in commands:
            assert not str(reply := self.source.read()).startswith("-"), (command, reply)

    def run_import_cli(self, *options):
        return run_cli("import", self.source_url, "--to", self.target_url, *options)

    def run_import(self, quick=False, prune=False, on_progress=lambda completed_count: None):
        """Run an import in-process, which starts faster than the CLI. Return results by key."""
        connections = [
            RedisConnection("source", self.source_url),
            RedisConnection("target", self.target_url),
        ]
        try:
            results = Migration(*connections, b"*", self.type_names).run(quick, prune, on_progress)
            return {result.key.decode(): result for result in results}
        finally:
            for connection in connections:
                connection.close()

    def import_outcomes(self, **options):
        return {key: result.outcome for key, result in self.run_import(**options).items()}

    def read_applied_index(self):
        return int(self.target.call("INFO raft").split(b"raft_applied_index:")[1].split()[0])

    def assert_identical(self, *keys):
        for args in (
            split_command(template.format(key)) for key in keys for template in COMPARISON_COMMANDS
        ):
            original = normalize_reply(args, self.source.call(args))
            assert (
                drop_unknown_fields(normalize_reply(args, self.target.call(args)), original)
                == original
            )


def drop_unknown_fields(copy, original):
    """Return `copy` without the XINFO fields that an older Redis lacks."""
    if not isinstance(original, list) or not isinstance(copy, list):
        return copy
    if original[:1] in ([b"length"], [b"name"]):
        fields = dict(zip(copy[::2], copy[1::2], strict=True))
        copy = [item for name in original[::2] for item in (name, fields[name])]
    return [*map(drop_unknown_fields, copy, original), *copy[len(original) :]]
