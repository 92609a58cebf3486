"""The messages between nodes of different shards, encoded as MessagePack."""

import msgspec

from tidelog_node.cluster.frames import SHARD_MESSAGE


class ShardNodeStatus(msgspec.Struct, frozen=True, tag="status"):
    """The first message on a link. It is repeated when it changes, and once a second."""

    # Empty while the sender's shard is joining.
    cluster_id: str
    shard_id: int
    token: str
    node_id: int
    endpoints: dict[str, str]
    term: int
    is_leader: bool
    is_available: bool
    map_revision: int
    definitions_revision: int
    # From a leader: why its shard cannot move slots, or "".
    problem: str


class ShardCall(msgspec.Struct, tag="call"):
    """Asks the receiver to execute a command on its shard."""

    call_id: int
    args: list[bytes]


class ShardReply(msgspec.Struct, tag="reply"):
    """The reply to a `ShardCall`, in the format of the reply cache."""

    call_id: int
    data: bytes


ShardMessage = ShardNodeStatus | ShardCall | ShardReply

_decoder: msgspec.msgpack.Decoder[ShardMessage] = msgspec.msgpack.Decoder(ShardMessage)


def encode_shard_message(message: ShardMessage) -> bytes:
    return bytes([SHARD_MESSAGE]) + msgspec.msgpack.encode(message)


def decode_shard_message(frame: bytes) -> ShardMessage:
    return _decoder.decode(memoryview(frame)[1:])
