"""The reply that a blocked reader gets when its key or group changes."""

import pytest

from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient

GROUP_READ = "XREADGROUP GROUP g {} COUNT 1 BLOCK 0 STREAMS s >"
PLAIN_READ = "XREAD BLOCK 0 STREAMS s $"
NO_GROUP_ERROR = "-NOGROUP No such key 's' or consumer group 'g' in XREADGROUP with GROUP option"
WRONG_TYPE_ERROR = "-WRONGTYPE Operation against a key holding the wrong kind of value"
KEY_REMOVAL_COMMANDS = [
    "DEL s",
    "UNLINK s",
    "RENAME s t",
    "FLUSHDB",
    "FLUSHALL",
    "PEXPIRE s 1",
    "EXPIRE s 0",
]


def build_read_reply(*ids):
    return [[b"s", [[entry_id.encode(), [b"f", b"v"]] for entry_id in ids]]]


class BlockedReaderHarness:
    """Blocks readers on one node and writes through another."""

    def __init__(self, ports):
        self.port = ports[0]
        self.observer = RespClient(ports[0])
        self.writer = RespClient(ports[1])
        self.readers = []
        self.run_writes("XGROUP CREATE s g $ MKSTREAM")
        wait_until(lambda: self.get_blocked_count() == 0)

    def get_blocked_count(self):
        return int(self.observer.call("INFO clients").split(b"blocked_clients:")[1].split()[0])

    def start_blocked_reader(self, command):
        blocked_count = self.get_blocked_count()
        self.readers.append(RespClient(self.port))
        self.readers[-1].send(command)
        wait_until(lambda: self.get_blocked_count() == blocked_count + 1, interval=0.002)
        return self.readers[-1]

    def run_writes(self, *commands):
        for command in commands:
            reply = self.writer.call(command)
            assert not str(reply).startswith("-"), (command, reply)

    def is_waiting(self, reader):
        # A read barrier: the reply implies that the readers' node has applied all earlier writes.
        self.observer.call("EXISTS s")
        return not reader.has_input() and self.get_blocked_count() > 0


@pytest.fixture
def harness(any_ports):
    harness = BlockedReaderHarness(any_ports)
    yield harness
    for connection in [harness.observer, harness.writer, *harness.readers]:
        connection.close()


@pytest.mark.parametrize("command", [*KEY_REMOVAL_COMMANDS, "XGROUP DESTROY s g"])
def test_xreadgroup_gets_nogroup_when_group_is_removed(harness, command):
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.run_writes(command)
    assert reader.read() == NO_GROUP_ERROR


def test_xreadgroup_gets_wrongtype_when_key_becomes_string(harness):
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.run_writes("SET s text")
    assert reader.read() == WRONG_TYPE_ERROR


def test_xreadgroup_gets_nogroup_when_stream_is_replaced(harness):
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.run_writes("XADD other 1-1 f v", "RENAME other s")
    assert reader.read() == NO_GROUP_ERROR


def test_xread_stays_blocked_when_key_is_removed(harness):
    reader = harness.start_blocked_reader(PLAIN_READ)
    harness.run_writes("DEL s", "SET s text", "FLUSHALL", "XADD s MAXLEN 0 0-1 f v", "RENAME s t")
    assert harness.is_waiting(reader)
    harness.run_writes("XADD s 5-1 f v")
    assert reader.read() == build_read_reply("5-1")


@pytest.mark.parametrize("read_command", [PLAIN_READ, GROUP_READ.format("c")])
def test_rename_wakes_readers_of_destination_key(harness, read_command):
    reader = harness.start_blocked_reader(read_command)
    harness.run_writes("XADD other 1-1 f v", "XGROUP CREATE other g 0", "RENAME other s")
    assert reader.read() == build_read_reply("1-1")


def test_xgroup_setid_to_earlier_id_wakes_reader(harness):
    harness.run_writes("XADD s 1-1 f v", "XGROUP SETID s g $")
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.run_writes("XGROUP SETID s g 0", "XADD s 2-1 f v")
    assert reader.read() == build_read_reply("1-1")


def test_xread_resolves_last_id_when_it_blocks(harness):
    harness.run_writes("XADD s 5-1 f v")
    reader = harness.start_blocked_reader(PLAIN_READ)
    harness.run_writes("DEL s", "XADD s 3-1 f v")
    assert harness.is_waiting(reader)
    harness.run_writes("XADD s 6-1 f v")
    assert reader.read() == build_read_reply("6-1")


def test_xread_observes_transaction_atomically(harness):
    reader = harness.start_blocked_reader(PLAIN_READ)
    harness.run_writes("MULTI", "XADD s 1-1 f v", "XDEL s 1-1", "EXEC")
    assert harness.is_waiting(reader)
    harness.run_writes("MULTI", "XADD s 2-1 f v", "XADD s 3-1 f v", "EXEC")
    assert reader.read() == build_read_reply("2-1", "3-1")


def test_xreadgroup_ignores_writes_to_other_database(harness):
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.run_writes("SELECT 1", "XADD s 1-1 f v", "FLUSHDB")
    assert harness.is_waiting(reader)


def test_xreadgroup_serves_readers_in_arrival_order(harness):
    readers = [harness.start_blocked_reader(GROUP_READ.format(name)) for name in "dbca"]
    harness.run_writes("XADD s 1-1 f v")
    assert readers[0].read() == build_read_reply("1-1")
    harness.run_writes("MULTI", "XADD s 2-1 f v", "XADD s 3-1 f v", "EXEC")
    assert [reader.read() for reader in readers[1:3]] == [
        build_read_reply("2-1"),
        build_read_reply("3-1"),
    ]
    assert harness.is_waiting(readers[3])


def test_xreadgroup_disconnected_reader_consumes_nothing(harness):
    closed_reader = harness.start_blocked_reader(GROUP_READ.format("gone"))
    closed_reader.send(GROUP_READ.format("gone"))
    reader = harness.start_blocked_reader(GROUP_READ.format("stays"))
    closed_reader.close()
    wait_until(lambda: harness.get_blocked_count() == 1)
    harness.run_writes("XADD s 1-1 f v", "XADD s 2-1 f v")
    assert reader.read() == build_read_reply("1-1")
    assert harness.observer.call("XPENDING s g") == [1, b"1-1", b"1-1", [[b"stays", b"1"]]]


def test_xread_delays_later_pipelined_commands(harness):
    reader = harness.start_blocked_reader(PLAIN_READ)
    reader.send("SET after 1", "XLEN s")
    assert harness.observer.call("EXISTS after") == 0
    harness.run_writes("XADD s 1-1 f v")
    assert [reader.read() for _ in range(3)] == [build_read_reply("1-1"), "+OK", 1]


def test_xnack_wakes_reader_with_claim_option(harness):
    harness.run_writes("XADD s 1-1 f v", "XREADGROUP GROUP g first STREAMS s >")
    reader = harness.start_blocked_reader(
        "XREADGROUP GROUP g second BLOCK 0 CLAIM 100000000 STREAMS s >"
    )
    harness.run_writes("XNACK s g FAIL IDS 1 1-1")
    [[_, [[entry_id, _, _, deliveries]]]] = reader.read()
    assert (entry_id, deliveries) == (b"1-1", 1)


def test_xreadgroup_gets_entry_before_next_pipelined_command(harness):
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.writer.send("XADD s 1-0 f v", "DEL s")
    assert reader.read() == build_read_reply("1-0")


@pytest.mark.parametrize("options", ["", "COUNT 1"])
def test_pipelined_xadds_serve_one_reader_each(harness, options):
    readers = [
        harness.start_blocked_reader(f"XREADGROUP GROUP g {name} {options} BLOCK 0 STREAMS s >")
        for name in "abcd"
    ]
    harness.writer.send(*["XADD s * f v"] * 5)
    entry_ids = [harness.writer.read().decode() for _ in range(5)]
    assert [reader.read() for reader in readers] == list(map(build_read_reply, entry_ids[:4]))


def test_xreadgroup_observes_transaction_atomically(harness):
    reader = harness.start_blocked_reader(GROUP_READ.format("c"))
    harness.run_writes("MULTI", "XADD s 1-1 f v", "XDEL s 1-1", "XADD s 2-1 f v", "EXEC")
    assert reader.read() == build_read_reply("2-1")


@pytest.mark.parametrize(
    ("pop_command", "write_command", "expected"),
    [
        ("BLPOP other k 0", "RPUSH k a b", [b"k", b"a"]),
        ("BRPOP k 0", "RENAME list k", [b"k", b"b"]),
        ("BLMPOP 0 1 k RIGHT COUNT 5", "COPY list k", [b"k", [b"b", b"a"]]),
        ("BLMOVE k other LEFT LEFT 0", "LMOVE list k RIGHT LEFT", b"b"),
        ("BRPOPLPUSH k zset 0", "RPUSH k a", WRONG_TYPE_ERROR),
        ("BZPOPMIN k 0", "ZINCRBY k 1.5 a", [b"k", b"a", b"1.5"]),
        ("BZPOPMAX k 0", "ZUNIONSTORE k 1 zset", [b"k", b"b", b"2"]),
        ("BZMPOP 0 1 k MIN COUNT 5", "ZRANGESTORE k zset 0 0", [b"k", [[b"a", b"1"]]]),
    ],
)
def test_pop_is_served_by_command_that_creates_key(harness, pop_command, write_command, expected):
    harness.run_writes("RPUSH list a b", "ZADD zset 1 a 2 b")
    reader = harness.start_blocked_reader(pop_command)
    harness.run_writes(write_command)
    assert reader.read() == expected


def test_blmove_passes_element_to_next_blocked_pop(harness):
    commands = ["BLPOP c 0", "BLMOVE b c LEFT LEFT 0", "BLMOVE a b LEFT LEFT 0"]
    readers = [harness.start_blocked_reader(command) for command in commands]
    harness.run_writes("RPUSH a x")
    assert [reader.read() for reader in readers] == [[b"c", b"x"], b"x", b"x"]
    assert harness.writer.call("EXISTS a b c") == 0


def test_pop_waits_for_key_of_its_own_type(harness):
    list_reader = harness.start_blocked_reader("BLPOP k 0")
    sorted_set_reader = harness.start_blocked_reader("BZPOPMIN k 0")
    harness.run_writes("ZADD k 1 a")
    assert sorted_set_reader.read() == [b"k", b"a", b"1"]
    harness.run_writes("MULTI", "RPUSH k a", "DEL k", "SET k text", "EXEC")
    assert harness.is_waiting(list_reader)
    harness.run_writes("DEL k", "RPUSH k b")
    assert list_reader.read() == [b"k", b"b"]
