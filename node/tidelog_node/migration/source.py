"""The servers that together hold the source's data: one Redis, or a Redis Cluster's primaries."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from tidelog_node.migration.connection import RedisConnection, ServerError
from tidelog_node.migration.key_writer import Origin
from tidelog_node.migration.server_checks import (
    check_identity,
    read_identity,
    read_server_mode,
    wait_for_replication,
)
from tidelog_node.migration.slot_map import SlotMap, read_slot_map


class Source:
    """The shards of the source. `check_consistency` must pass before and after they are read."""

    def __init__(self, seed_connection: RedisConnection) -> None:
        self._address = seed_connection.address
        self._all_addresses = {seed_connection.address}
        self._slot_map: SlotMap | None = None
        self._shards_by_id: dict[bytes, RedisConnection] = {}
        if read_server_mode(seed_connection) == "cluster":
            self._slot_map = slot_map = read_slot_map(seed_connection)
            self._all_addresses.update(map(str, slot_map.endpoints.values()))
            for node_id in slot_map.get_primary_ids():
                connection = seed_connection.create_peer_connection(
                    "source's shard", slot_map.endpoints[node_id]
                )
                connection.is_cluster_node = True
                self._shards_by_id[node_id] = connection
        self.shards = list(self._shards_by_id.values()) or [seed_connection]
        try:
            self._identities = {shard: read_identity(shard) for shard in self.shards}
        finally:
            self.close()
        for shard, identity in self._identities.items():
            shard.on_connect = partial(check_identity, expected=identity)

    def close(self) -> None:
        for shard in self.shards:
            shard.close()

    def check_consistency(self) -> None:
        """Raise ServerError unless the same servers still hold all the data, and are up to date."""
        for shard, identity in self._identities.items():
            wait_for_replication(shard)
            check_identity(shard, identity)
            if self._slot_map is not None and read_slot_map(shard) != self._slot_map:
                raise ServerError(
                    f"{shard.name} reports that slots have moved or failed over; "
                    "run this again once the cluster is stable"
                )

    def get_shard(self, key: bytes) -> RedisConnection:
        if self._slot_map is None:
            return self.shards[0]
        return self._shards_by_id[self._slot_map.get_owner_id(key)]

    def get_origin(self, db: int) -> Origin:
        aliases = frozenset(f"{address}/{db}".encode() for address in self._all_addresses)
        return Origin(f"{self._address}/{db}".encode(), aliases)

    def count_keys(self) -> Counter[int]:
        """Return the number of keys in each database that has any."""
        key_counts: Counter[int] = Counter()
        for shard in self.shards:
            for name, value in shard.read_info("keyspace").items():
                if name.startswith("db"):
                    key_counts[int(name.removeprefix("db"))] += _parse_counts(value)["keys"]
        return +key_counts


def scan_all_keys(shard: RedisConnection, db: int) -> Iterator[list[bytes]]:
    """Yield every key in pages. Raises ServerError at the end if SCAN has omitted some."""
    shard.select(db)
    before = _read_keyspace_state(shard, db)
    listed_count = 0
    for keys in shard.scan_keys():
        listed_count += len(keys)
        yield keys
    # SCAN may omit a key that is written meanwhile, so a busy server's counts are unreliable.
    expected_count = before[0]
    if listed_count < expected_count and _read_keyspace_state(shard, db) == before:
        raise ServerError(
            f"{shard.name} has at least {expected_count:,} keys in db {db}, but SCAN lists "
            f"{listed_count:,}; a proxy or the user's permissions hide the others"
        )


def _read_keyspace_state(shard: RedisConnection, db: int) -> tuple[int, list[str | None]]:
    """Return the number of keys without an expiry, and INFO fields that any write changes."""
    info = shard.read_info("keyspace", "persistence")
    counts = _parse_counts(info.get(f"db{db}", ""))
    change_fields = ("rdb_changes_since_last_save", "rdb_last_save_time")
    return counts["keys"] - counts["expires"], [info.get(name) for name in change_fields]


def _parse_counts(keyspace_line: str) -> Counter[str]:
    """Parse "keys=3,expires=1,..."."""
    fields = (field.partition("=") for field in keyspace_line.split(","))
    return Counter({name: int(value) for name, _, value in fields if value.isdigit()})
