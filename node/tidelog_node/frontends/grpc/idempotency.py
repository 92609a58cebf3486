"""Encodes idempotency keys. Unlike those of RESP clients, they are retained for a time."""

from typing import Final, TypeAlias

from google.protobuf.message import Message

from tidelog.v1.delivery_pb2 import ScheduleRequest
from tidelog.v1.streams_pb2 import AppendRequest, RecordIdempotencyKeyRequest
from tidelog_node.versions import VERSION_2

_KeyedRequest: TypeAlias = AppendRequest | RecordIdempotencyKeyRequest | ScheduleRequest

_DEFAULT_PRODUCER: Final = b"default"


def set_default_ttl(request: Message, cluster_version: int) -> None:
    """Select the stream's TTL for a request without one. Version 1 has only Redis's window."""
    if (
        cluster_version >= VERSION_2
        and isinstance(request, (AppendRequest, RecordIdempotencyKeyRequest))
        and not request.HasField("idempotency_ttl_ms")
    ):
        request.idempotency_ttl_ms = 0


def encode_idempotency_key(request: _KeyedRequest, idempotency_key: bytes) -> list[bytes]:
    """Return the producer and the key."""
    return [request.producer or _DEFAULT_PRODUCER, idempotency_key]


def encode_ttl_option(request: _KeyedRequest) -> list[bytes]:
    if not request.HasField("idempotency_ttl_ms"):
        return []
    ttl_ms = request.idempotency_ttl_ms
    return [b"IDMPTTL", b"%d" % ttl_ms if ttl_ms else b"DEFAULT"]


def encode_idempotency_options(request: _KeyedRequest, idempotency_key: bytes) -> list[bytes]:
    """Return the options that deduplicate one entry: by its key, by its fields, or not at all."""
    if idempotency_key:
        key_args = encode_idempotency_key(request, idempotency_key)
        return [b"IDMP", *key_args, *encode_ttl_option(request)]
    if not request.producer:
        return []
    # Equal fields may be a new event, so they are retained for long only on request.
    ttl_option = encode_ttl_option(request) if request.idempotency_ttl_ms else []
    return [b"IDMPAUTO", request.producer, *ttl_option]
