"""Converts shards, keys, groups and entries to the dashboard's JSON, truncating long text."""

from typing import Final

from librt.strings import read_u32_le

from tidelog_node.coordination.view import ClusterView
from tidelog_node.frontends.http.group_stats import GroupSample
from tidelog_node.keyspace.values import Value
from tidelog_node.protocol.entry_body import decode_body
from tidelog_node.protocol.entry_id import ID_BYTES, format_id, unpack_id
from tidelog_node.protocol.replies import Entries
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.streams.dead_letters import parse_dead_letter
from tidelog_node.streams.policies.rules import Policy
from tidelog_node.streams.stream import Stream
from tidelog_node.text import escape_unprintable

JsonObject = dict[str, object]

_MAX_TEXT_BYTES: Final = 300
_MAX_FIELDS: Final = 20
# Beyond these, an entry's own card truncates it too, and offers its values for download.
_MAX_WHOLE_ENTRY_BYTES: Final = 256 * 1024
_MAX_WHOLE_ENTRY_FIELDS: Final = 2000
# Stop reading entries after this many bytes, so that large entries do not delay clients.
_MAX_READ_BYTES: Final = 4 << 20


def format_text(data: bytes, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    """Return `data` as printable text, truncated at a character boundary if it is too long."""
    if len(data) <= max_bytes:
        return escape_unprintable(data)
    length = max_bytes
    while length > max_bytes - 3 and data[length] & 0xC0 == 0x80:  # Inside a UTF-8 character.
        length -= 1
    return f"{escape_unprintable(data[:length])}… ({len(data):,} bytes)"


def build_sharding_view(view: ClusterView) -> JsonObject:
    shards = [
        {
            "id": shard.shard_id,
            "state": shard.state,
            "slots": shard.slot_count,
            "targetSlots": shard.target_slot_count,
            "outgoingSlots": shard.outgoing_slot_count,
            "problem": shard.problem,
            "nodes": [
                {
                    "id": node.node_id,
                    "http": node.endpoints.get("http"),
                    "isLeader": node.is_leader,
                    "isAvailable": node.is_available,
                }
                for node in sorted(shard.nodes, key=lambda node: node.node_id)
            ],
        }
        for shard in view.shards
    ]
    return {"shardId": view.shard_id, "shards": shards}


def build_stream_view(stream: Stream) -> JsonObject:
    """`number` is the object ID. Links use it because a stream's name may not fit in a URL."""
    return {
        "db": stream.db,
        "number": stream.object_id,
        "name": format_text(stream.key),
        "length": stream.length,
        "added": stream.entries_added,
        "groups": stream.group_count,
        "lastId": format_id(stream.last_id).decode(),
    }


def build_group_view(state: ReplicatedState, group: GroupSample) -> JsonObject:
    health = group.health
    value = state.keyspace.get_by_id(group.db, group.stream_object_id)
    consumer_group = state.streams.get_group(
        value if isinstance(value, Stream) else None, health.name
    )
    return {
        "db": group.db,
        "stream": {"number": group.stream_object_id, "name": format_text(group.key)},
        "number": consumer_group and consumer_group.object_id,
        "name": format_text(health.name),
        "lag": health.lag,
        "pending": health.pending_count,
        "oldestPendingMs": health.oldest_pending_age_ms if health.pending_count else None,
        "consumers": health.consumer_count,
    }


def build_entry_views(entries: Entries) -> list[JsonObject]:
    """Return the views of `entries`, which must be a reversed range."""
    views: list[JsonObject] = []
    remaining_bytes = _MAX_READ_BYTES
    while remaining_bytes > 0 and (block := entries.read_block()) is not None:
        for index in reversed(range(block.start, block.stop)):
            start = int(read_u32_le(block.ends, 4 * (index - 1))) if index else 0
            remaining_bytes -= int(read_u32_le(block.ends, 4 * index)) - start
            entry_id = format_id(unpack_id(block.ids, ID_BYTES * index)).decode()
            views.append({"id": entry_id, **build_fields_view(decode_body(block.bodies, start))})
    return views


def build_fields_view(items: list[bytes]) -> JsonObject:
    items, dead_letter = _split_dead_letter(items, _MAX_TEXT_BYTES)
    texts = [format_text(item) for item in items[: 2 * _MAX_FIELDS]]
    return {
        "fields": list(zip(texts[::2], texts[1::2], strict=True)),
        "moreFields": (len(items) - len(texts)) // 2,
        "deadLetter": dead_letter,
    }


def build_whole_entry_view(items: list[bytes]) -> JsonObject:
    """Each field is its name, its value, and whether that is truncated."""
    items, dead_letter = _split_dead_letter(items, _MAX_WHOLE_ENTRY_BYTES)
    fields: list[tuple[str, str, bool]] = []
    remaining_bytes = _MAX_WHOLE_ENTRY_BYTES
    for index in range(0, min(len(items), 2 * _MAX_WHOLE_ENTRY_FIELDS), 2):
        value, max_bytes = items[index + 1], max(remaining_bytes, _MAX_TEXT_BYTES)
        fields.append(
            (format_text(items[index]), format_text(value, max_bytes), len(value) > max_bytes)
        )
        remaining_bytes -= len(value)
    return {
        "fields": fields,
        "moreFields": len(items) // 2 - len(fields),
        "deadLetter": dead_letter,
    }


def _split_dead_letter(
    items: list[bytes], max_reason_bytes: int
) -> tuple[list[bytes], JsonObject | None]:
    dead_letter = parse_dead_letter(items)
    if dead_letter is None:
        return items, None
    return dead_letter.fields, {
        "stream": format_text(dead_letter.stream_key),
        "id": format_text(dead_letter.entry_id),
        "group": format_text(dead_letter.group_name),
        "deliveries": format_text(dead_letter.delivery_count),
        "reason": format_text(dead_letter.reason, max_reason_bytes),
    }


def build_key_view(state: ReplicatedState, value: Value) -> JsonObject:
    return {
        "db": value.db,
        "number": value.object_id,
        "name": format_text(value.key),
        "type": value.get_type_name().decode(),
        "bytes": value.get_size_bytes(),
        "expiresMs": value.expires_ms and state.clock.to_unix_ms(value.expires_ms),
    }


def build_policy_view(policy: Policy) -> JsonObject:
    group = policy.group_pattern
    return {
        "pattern": format_text(policy.pattern),
        "group": None if group is None else format_text(group),
        "options": " ".join(map(format_text, policy.args[1 if group is None else 3 :])),
    }
