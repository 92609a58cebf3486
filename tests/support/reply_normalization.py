"""Removes the parts of a reply that depend on the clock or are listed in docs/differences.md.

Tests keep every duration close to a multiple of `TIME_BUCKET_MS`, so times are compared after
rounding to that unit.
"""

import time

from tests.support.resp_client import Resp3Map

TIME_BUCKET_MS = 100_000_000


def normalize_reply(args, reply):
    name = args[0].upper()
    if name.startswith(b"Z"):
        return _normalize_negative_zero(reply)
    if isinstance(reply, str):
        return reply
    if name == b"XINFO":
        return _normalize_xinfo(reply)
    if name == b"XPENDING" and len(args) > 3:
        return [[*row[:2], _normalize_duration(row[2]), row[3]] for row in reply]
    if name == b"XREADGROUP":
        return _normalize_claimed_entries(reply)
    if name in (b"TTL", b"PTTL"):
        return _normalize_duration(reply * 1000 if name == b"TTL" and reply > 0 else reply)
    if name in (b"EXPIRETIME", b"PEXPIRETIME"):
        return _normalize_timestamp(reply * 1000 if name == b"EXPIRETIME" and reply > 0 else reply)
    if name in (b"HTTL", b"HPTTL", b"HEXPIRETIME", b"HPEXPIRETIME"):
        return [normalize_reply([name[1:]], item) for item in reply]
    if name in (b"KEYS", b"SINTER", b"SUNION", b"SDIFF"):
        return type(reply)(sorted(reply))
    if name == b"SCAN":
        return [reply[0], sorted(reply[1])]
    if name == b"MEMORY" and isinstance(reply, int):
        return "<size>" if reply > 0 else reply
    return reply


def _normalize_negative_zero(reply):
    if isinstance(reply, list):
        return type(reply)(map(_normalize_negative_zero, reply))
    return {b"-0": b"0", ",-0": ",0"}.get(reply, reply)


def _normalize_duration(ms):
    return ms if ms < 0 else f"<{round(ms / TIME_BUCKET_MS)} buckets>"


def _normalize_timestamp(unix_ms):
    return (
        unix_ms
        if unix_ms <= 0
        else f"<bucket {round((unix_ms - time.time() * 1000) / TIME_BUCKET_MS)}>"
    )


def _normalize_claimed_entries(reply):
    """Normalize the idle times that CLAIM adds. For a released entry, it equals the Unix time."""
    if not isinstance(reply, list):
        return reply
    if len(reply) == 4 and isinstance(reply[2], int):
        idle = (
            "<since epoch>"
            if abs(reply[2] - time.time() * 1000) < TIME_BUCKET_MS
            else _normalize_duration(reply[2])
        )
        return [*reply[:2], idle, reply[3]]
    return type(reply)(map(_normalize_claimed_entries, reply))


def _normalize_xinfo(reply):
    if not isinstance(reply, list):
        return reply
    if not isinstance(reply, Resp3Map) and reply[:1] not in ([b"length"], [b"name"]):
        return [_normalize_xinfo(item) for item in reply]
    fields = type(reply)()
    for name, value in zip(reply[::2], reply[1::2], strict=True):
        if name in (b"radix-tree-keys", b"radix-tree-nodes") and isinstance(value, int):
            value = "<storage>"
        elif name in (b"idle", b"inactive"):
            value = _normalize_duration(value)
        elif name in (b"seen-time", b"active-time"):
            value = _normalize_timestamp(value)
        elif name == b"pending" and isinstance(value, list):
            value = [[*row[:-2], _normalize_timestamp(row[-2]), row[-1]] for row in value]
        elif name in (b"groups", b"consumers"):
            value = _normalize_xinfo(value)
        fields += [name, value]
    return fields
