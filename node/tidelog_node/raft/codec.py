"""The wire format of Raft messages: a type byte, then the term and each field as little-endian i64.

The sender, the recipient, the length and the protocol version come from the transport.
"""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, read_u32_le, write_i64_le, write_u32_le
from mypy_extensions import i64

from tidelog_node.gather_writer import GatherWriter
from tidelog_node.raft.entries import MEMBERSHIP, Entry
from tidelog_node.raft.messages import (
    AppendAccepted,
    AppendEntries,
    AppendRejected,
    Heartbeat,
    HeartbeatResponse,
    LeaderSynced,
    RaftMessage,
    TimeoutNow,
    VotePurpose,
    VoteRequest,
    VoteResponse,
)

_APPEND_ENTRIES: Final = 1
_APPEND_ACCEPTED: Final = 2
_APPEND_REJECTED: Final = 3
_HEARTBEAT: Final = 4
_HEARTBEAT_RESPONSE: Final = 5
_VOTE_REQUEST: Final = 6
_VOTE_RESPONSE: Final = 7
_TIMEOUT_NOW: Final = 8
_LEADER_SYNCED: Final = 9

# Term (8), time (8), data length (4), kind (1).
_ENTRY_HEADER_BYTES: Final = 21


def gather_append_entries(message: AppendEntries) -> GatherWriter:
    """Like `encode_message`, without copying the data of large entries."""
    writer = GatherWriter()
    out = writer.buffer
    _write_header(out, _APPEND_ENTRIES, message)
    write_i64_le(out, message.prev_index)
    write_i64_le(out, message.prev_term)
    write_i64_le(out, message.commit_index)
    write_i64_le(out, len(message.entries))
    for entry in message.entries:
        write_i64_le(out, entry.term)
        write_i64_le(out, entry.time_ms)
        write_u32_le(out, len(entry.data))
        out.append(entry.kind)
        writer.write(entry.data)
    return writer


def encode_message(message: RaftMessage, out: BytesWriter) -> None:
    if isinstance(message, AppendEntries):
        out.write(gather_append_entries(message).join())
    elif isinstance(message, AppendAccepted):
        _write_header(out, _APPEND_ACCEPTED, message)
        write_i64_le(out, message.matched_index)
        write_i64_le(out, message.synced_index)
    elif isinstance(message, LeaderSynced):
        _write_header(out, _LEADER_SYNCED, message)
        write_i64_le(out, message.index)
    elif isinstance(message, Heartbeat):
        _write_header(out, _HEARTBEAT, message)
        write_i64_le(out, message.match_index)
        write_i64_le(out, message.commit_index)
        write_i64_le(out, message.read_round)
    elif isinstance(message, HeartbeatResponse):
        _write_header(out, _HEARTBEAT_RESPONSE, message)
        write_i64_le(out, message.read_round)
    elif isinstance(message, AppendRejected):
        _write_header(out, _APPEND_REJECTED, message)
        write_i64_le(out, message.prev_index)
        write_i64_le(out, message.hint_index)
        write_i64_le(out, message.hint_term)
    elif isinstance(message, VoteRequest):
        _write_header(out, _VOTE_REQUEST, message)
        write_i64_le(out, message.purpose.value)
        write_i64_le(out, message.last_index)
        write_i64_le(out, message.last_term)
    elif isinstance(message, VoteResponse):
        _write_header(out, _VOTE_RESPONSE, message)
        write_i64_le(out, int(message.is_pre_vote))
        write_i64_le(out, int(message.is_granted))
    else:
        assert isinstance(message, TimeoutNow)
        _write_header(out, _TIMEOUT_NOW, message)


def decode_message(data: bytes, offset: i64, sender: int, recipient: int) -> RaftMessage:
    """Decode the message at `offset`. Raise ValueError if it is truncated or malformed."""
    try:
        return _decode_fields(data, offset, sender, recipient)
    except IndexError:
        raise ValueError(f"Raft message from {sender} is truncated at byte {len(data)}") from None


def _write_header(out: BytesWriter, type_code: int, message: RaftMessage) -> None:
    out.append(type_code)
    write_i64_le(out, message.term)


def _decode_fields(data: bytes, offset: i64, sender: int, recipient: int) -> RaftMessage:
    type_code = data[offset]
    term = read_i64_le(data, offset + 1)
    if type_code == _TIMEOUT_NOW:
        return TimeoutNow(sender, recipient, term)
    first = read_i64_le(data, offset + 9)
    if type_code == _HEARTBEAT_RESPONSE:
        return HeartbeatResponse(sender, recipient, term, first)
    if type_code == _LEADER_SYNCED:
        return LeaderSynced(sender, recipient, term, first)
    second = read_i64_le(data, offset + 17)
    if type_code == _APPEND_ACCEPTED:
        return AppendAccepted(sender, recipient, term, first, second)
    if type_code == _VOTE_RESPONSE:
        return VoteResponse(sender, recipient, term, first != 0, second != 0)
    third = read_i64_le(data, offset + 25)
    if type_code == _APPEND_ENTRIES:
        entries = _decode_entries(data, offset + 33, first)
        return AppendEntries(sender, recipient, term, first, second, third, entries)
    if type_code == _HEARTBEAT:
        return Heartbeat(sender, recipient, term, first, second, third)
    if type_code == _APPEND_REJECTED:
        return AppendRejected(sender, recipient, term, first, second, third)
    if type_code == _VOTE_REQUEST:
        return VoteRequest(sender, recipient, term, VotePurpose(first), second, third)
    raise ValueError(f"unknown Raft message type {type_code}")


def _decode_entries(data: bytes, offset: i64, index: i64) -> list[Entry]:
    last_index: i64 = index + read_i64_le(data, offset)
    offset += 8
    entries: list[Entry] = []
    while index < last_index:
        index += 1
        start: i64 = offset + _ENTRY_HEADER_BYTES
        end: i64 = start + i64(read_u32_le(data, offset + 16))
        kind = data[start - 1]
        if end > len(data) or kind > MEMBERSHIP:
            raise ValueError(f"entry {index} of a Raft message is truncated or has an unknown kind")
        term = read_i64_le(data, offset)
        entries.append(Entry(index, term, read_i64_le(data, offset + 8), kind, data[start:end]))
        offset = end
    return entries
