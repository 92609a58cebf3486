"""The slot map of a Redis Cluster, as one of its nodes reports it."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from tidelog_node.migration.connection import Endpoint, RedisConnection, ServerError


class SlotRange(NamedTuple):
    """An inclusive range of hash slots, and the primary that owns it."""

    first_slot: int
    last_slot: int
    primary_id: bytes


@dataclass(frozen=True)
class SlotMap:
    """Two maps are equal if they assign every slot to the same node ID."""

    ranges: list[SlotRange]
    # By node ID, replicas included.
    endpoints: dict[bytes, Endpoint] = field(compare=False)

    def get_primary_ids(self) -> list[bytes]:
        return list(dict.fromkeys(slot_range.primary_id for slot_range in self.ranges))

    def get_owner_id(self, key: bytes) -> bytes:
        index = bisect_left(self.ranges, key_slot(key), key=lambda slots: slots.last_slot)
        return self.ranges[index].primary_id


def read_slot_map(connection: RedisConnection) -> SlotMap:
    """Raises ServerError if a slot has no owner, or is migrating to or from this node."""
    _check_no_migration(connection)
    ranges: list[SlotRange] = []
    endpoints: dict[bytes, Endpoint] = {}
    for first_slot, last_slot, *nodes in connection.call("CLUSTER", "SLOTS"):
        ranges.append(SlotRange(first_slot, last_slot, nodes[0][2]))
        for host, port, node_id, *_ in nodes:
            # A null or empty host means the host that was queried.
            endpoints[node_id] = Endpoint(host.decode() if host else connection.host, port)
    assigned_count = sum(last_slot - first_slot + 1 for first_slot, last_slot, _ in ranges)
    if assigned_count != REDIS_CLUSTER_HASH_SLOTS:
        raise ServerError(
            f"{connection.name} knows the owners of only {assigned_count:,} of the cluster's "
            f"{REDIS_CLUSTER_HASH_SLOTS:,} slots"
        )
    return SlotMap(sorted(ranges), endpoints)


def _check_no_migration(connection: RedisConnection) -> None:
    # A node lists its own migrations, as "[slot->-node]" or "[slot-<-node]".
    for line in connection.call("CLUSTER", "NODES").decode(errors="replace").splitlines():
        for slots in line.split()[8:]:
            if slots.startswith("["):
                slot = slots[1:].partition("-")[0]
                raise ServerError(
                    f"slot {slot} of {connection.name} is migrating; run this again afterwards"
                )
