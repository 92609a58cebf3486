"""Encodes each request message as command arguments. The command's parser validates them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

from tidelog.v1 import delivery_pb2 as delivery
from tidelog.v1 import entries_pb2 as entries
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import streams_pb2 as streams
from tidelog_node.frontends.grpc.columns import NO_FIELDS, REQUEST_TOO_LARGE, format_packed_ids
from tidelog_node.frontends.grpc.idempotency import (
    encode_idempotency_key,
    encode_idempotency_options,
    encode_ttl_option,
)
from tidelog_node.limits import MAX_ARGUMENTS
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_id import ID_BYTES
from tidelog_node.protocol.replies import CommandError, format_delivery_token

CommandArgs: TypeAlias = list[bytes]

_DEFAULT_COUNT: Final = 100
# The encoder of an ID list reports its work after this many IDs.
_IDS_PER_CHUNK: Final = 1000
_REFERENCES_ARGS: Final = {
    entries.REFERENCES_KEEP: [],
    entries.REFERENCES_DELETE: [b"DELREF"],
    entries.REFERENCES_ACKED: [b"ACKED"],
}
_NACK_MODE_ARGS: Final = {
    groups.NACK_MODE_FAIL: [b"FAIL"],
    groups.NACK_MODE_SILENT: [b"SILENT"],
    groups.NACK_MODE_FATAL: [b"FATAL"],
}


def _encode_argument(value: bytes | str | float | entries.EntryId) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, entries.EntryId):
        return b"%d-%d" % (value.ms, value.seq)
    return value if isinstance(value, bytes) else repr(value).encode()


def _encode_options(message: Any, **option_names: bytes) -> CommandArgs:
    """Encode each field named in `option_names` that is set in `message`.

    A boolean field becomes its option name. Any other field becomes the name and the value.
    """
    set_fields = {field.name: value for field, value in message.ListFields()}
    args = []
    for field, name in option_names.items():
        if (value := set_fields.get(field)) is not None:
            args += [name] if value is True else [name, _encode_argument(value)]
    return args


def _encode_enum(choices: Mapping[Any, CommandArgs], value: int) -> CommandArgs:
    if value not in choices:
        raise CommandError(b"ERR unknown enum value %d" % value)
    return choices[value]


def _encode_ids(ids: Sequence[entries.EntryId], preemption: Preemption | None) -> CommandArgs:
    if len(ids) > MAX_ARGUMENTS:
        raise CommandError(REQUEST_TOO_LARGE)
    args: CommandArgs = []
    for start in range(0, len(ids), _IDS_PER_CHUNK):
        chunk = ids[start : start + _IDS_PER_CHUNK]
        args += map(_encode_argument, chunk)
        if preemption is not None:
            preemption.add_work(len(chunk))
    return args


def _encode_packed_ids(packed_ids: bytes, preemption: Preemption | None) -> CommandArgs:
    if len(packed_ids) > MAX_ARGUMENTS * ID_BYTES:
        raise CommandError(REQUEST_TOO_LARGE)
    args: CommandArgs = []
    chunk_bytes = _IDS_PER_CHUNK * ID_BYTES
    for start in range(0, len(packed_ids), chunk_bytes):
        chunk = format_packed_ids(packed_ids[start : start + chunk_bytes])
        args += chunk
        if preemption is not None:
            preemption.add_work(len(chunk))
    return args


def _encode_ids_clause(
    ids: Sequence[entries.EntryId], preemption: Preemption | None
) -> CommandArgs:
    args = _encode_ids(ids, preemption)
    return [b"IDS", _encode_argument(len(args)), *args]


def _encode_bounds(request: streams.RangeRequest | groups.ListPendingRequest) -> CommandArgs:
    return [
        b"(" * bound.exclusive + _encode_argument(bound.id) if bound.HasField("id") else unbounded
        for bound, unbounded in ((request.start, b"-"), (request.end, b"+"))
    ]


def _encode_read_options(request: streams.ReadRequest | groups.ReadGroupRequest) -> CommandArgs:
    limits = _encode_options(
        request.limits, count=b"COUNT", total_count=b"MAXCOUNT", total_bytes=b"MAXSIZE"
    )
    return limits + _encode_options(
        request,
        block_ms=b"BLOCK",
        no_ack=b"NOACK",
        claim_idle_ms=b"CLAIM",
        with_deliveries=b"WITHDELIVERIES",
    )


def _encode_trim_options(trim: streams.Trim) -> CommandArgs:
    threshold = _encode_options(trim, max_length=b"MAXLEN", min_id=b"MINID")
    if not threshold:
        raise CommandError(b"ERR a trim needs max_length or min_id")
    threshold.insert(1, b"~" if trim.approximate else b"=")
    return (
        threshold
        + _encode_options(trim, limit=b"LIMIT")
        + _encode_enum(_REFERENCES_ARGS, trim.references)
    )


def encode_fields(fields: Iterable[entries.Field]) -> CommandArgs:
    args = [argument for field in fields for argument in (field.name, field.value)]
    if not args:
        raise CommandError(NO_FIELDS)
    return args


def encode_append_options(request: streams.AppendRequest) -> CommandArgs:
    """Return the XADD arguments between the key and the ID that all entries share."""
    trim = _encode_trim_options(request.trim) if request.HasField("trim") else []
    return [b"NOMKSTREAM"] * request.must_exist + trim


def encode_entry_id_args(request: streams.AppendRequest, entry: streams.NewEntry) -> CommandArgs:
    """Return the XADD arguments that identify one entry: its idempotency options and its ID."""
    args = encode_idempotency_options(request, entry.idempotency_key)
    if entry.HasField("id"):
        return [*args, _encode_argument(entry.id)]
    return [*args, b"%d-*" % entry.id_ms if entry.HasField("id_ms") else b"*"]


def encode_length(request: streams.StreamRequest) -> CommandArgs:
    return [b"XLEN", request.stream]


def encode_range(request: streams.RangeRequest) -> CommandArgs:
    start, end = _encode_bounds(request)
    count = _encode_options(request, count=b"COUNT")
    if request.reverse:
        return [b"XREVRANGE", request.stream, end, start, *count]
    return [b"XRANGE", request.stream, start, end, *count]


def encode_read(request: streams.ReadRequest) -> CommandArgs:
    keys = [position.stream for position in request.streams]
    starts = [
        b"$" if position.only_new else b"+" if position.last else _encode_argument(position.after)
        for position in request.streams
    ]
    return [b"XREAD", *_encode_read_options(request), b"STREAMS", *keys, *starts]


def encode_trim(request: streams.TrimRequest) -> CommandArgs:
    return [b"XTRIM", request.stream, *_encode_trim_options(request.trim)]


def encode_delete_entries(
    request: streams.DeleteEntriesRequest, preemption: Preemption | None
) -> CommandArgs:
    references = _encode_enum(_REFERENCES_ARGS, request.references)
    return [b"XDELEX", request.stream, *references, *_encode_ids_clause(request.ids, preemption)]


def encode_describe_stream(request: streams.StreamRequest) -> CommandArgs:
    return [b"XINFO", b"STREAM", request.stream]


def encode_list_streams(request: streams.ListStreamsRequest) -> CommandArgs:
    count = _encode_argument(request.count or _DEFAULT_COUNT)
    pattern = _encode_options(request, pattern=b"MATCH")
    return [
        b"SCAN",
        _encode_argument(request.cursor),
        *pattern,
        b"COUNT",
        count,
        b"TYPE",
        b"stream",
    ]


def encode_delete_streams(request: streams.DeleteStreamsRequest) -> CommandArgs:
    return [b"DEL", *request.streams]


def encode_set_last_id(request: streams.SetLastIdRequest) -> CommandArgs:
    options = _encode_options(
        request, entries_added=b"ENTRIESADDED", max_deleted_id=b"MAXDELETEDID"
    )
    return [b"XSETID", request.stream, _encode_argument(request.last_id), *options]


def encode_configure_idempotency(request: streams.ConfigureIdempotencyRequest) -> CommandArgs:
    options = _encode_options(request, duration_seconds=b"IDMP-DURATION", max_keys=b"IDMP-MAXSIZE")
    return [b"XCFGSET", request.stream, *options]


def encode_record_idempotency_key(request: streams.RecordIdempotencyKeyRequest) -> CommandArgs:
    key_args = encode_idempotency_key(request, request.idempotency_key)
    entry_id = _encode_argument(request.id)
    return [b"XIDMPRECORD", request.stream, *key_args, entry_id, *encode_ttl_option(request)]


def _encode_group_position(subcommand: bytes, request: groups.GroupPositionRequest) -> CommandArgs:
    start = b"$" if request.only_new else _encode_argument(request.after)
    options = _encode_options(request, create_stream=b"MKSTREAM", entries_read=b"ENTRIESREAD")
    return [b"XGROUP", subcommand, request.stream, request.group, start, *options]


def encode_create_group(request: groups.GroupPositionRequest) -> CommandArgs:
    return _encode_group_position(b"CREATE", request)


def encode_set_group_position(request: groups.GroupPositionRequest) -> CommandArgs:
    return _encode_group_position(b"SETID", request)


def encode_destroy_group(request: groups.GroupRequest) -> CommandArgs:
    return [b"XGROUP", b"DESTROY", request.stream, request.group]


def encode_list_groups(request: streams.StreamRequest) -> CommandArgs:
    return [b"XINFO", b"GROUPS", request.stream]


def encode_create_consumer(request: groups.ConsumerRequest) -> CommandArgs:
    return [b"XGROUP", b"CREATECONSUMER", request.stream, request.group, request.consumer]


def encode_delete_consumer(request: groups.ConsumerRequest) -> CommandArgs:
    return [b"XGROUP", b"DELCONSUMER", request.stream, request.group, request.consumer]


def encode_list_consumers(request: groups.GroupRequest) -> CommandArgs:
    return [b"XINFO", b"CONSUMERS", request.stream, request.group]


def encode_read_group(request: groups.ReadGroupRequest) -> CommandArgs:
    keys = [source.stream for source in request.streams]
    starts = [
        _encode_argument(source.pending_after) if source.HasField("pending_after") else b">"
        for source in request.streams
    ]
    prefix = [b"XREADGROUP", b"GROUP", request.group, request.consumer]
    return [*prefix, *_encode_read_options(request), b"STREAMS", *keys, *starts]


def encode_ack(request: groups.AckRequest, preemption: Preemption | None) -> CommandArgs:
    ids = _encode_ids(request.ids, preemption) + _encode_packed_ids(request.packed_ids, preemption)
    return [b"XACK", request.stream, request.group, *ids]


def encode_ack_and_delete(
    request: groups.AckAndDeleteRequest, preemption: Preemption | None
) -> CommandArgs:
    references = _encode_enum(_REFERENCES_ARGS, request.references)
    return [
        b"XACKDEL",
        request.stream,
        request.group,
        *references,
        *_encode_ids_clause(request.ids, preemption),
    ]


def encode_nack(request: groups.NackRequest, preemption: Preemption | None) -> CommandArgs:
    mode = _encode_enum(_NACK_MODE_ARGS, request.mode)
    options = _encode_options(
        request, deliveries=b"RETRYCOUNT", force=b"FORCE", delay_ms=b"DELAY", reason=b"REASON"
    )
    if request.HasField("owner"):
        options += [b"OWNER", *_encode_owner(request.owner)]
    return [
        b"XNACK",
        request.stream,
        request.group,
        *mode,
        *_encode_ids_clause(request.ids, preemption),
        *options,
    ]


def _encode_owner(owner: groups.Owner) -> CommandArgs:
    if owner.delivery_token:
        return [owner.consumer, format_delivery_token(owner.delivery_token)]
    return [owner.consumer, _encode_argument(owner.deliveries)]


def encode_extend(request: groups.ExtendRequest, preemption: Preemption | None) -> CommandArgs:
    ids = _encode_ids(request.ids, preemption) + _encode_packed_ids(request.packed_ids, preemption)
    return [b"XEXTEND", request.stream, request.group, *_encode_owner(request.owner), *ids]


def encode_commit(request: groups.CommitRequest, preemption: Preemption | None) -> CommandArgs:
    args = [b"XCOMMIT", request.stream, request.group, *_encode_owner(request.owner)]
    args.append(_encode_argument(request.id))
    for append in request.appends:
        args += [b"APPEND", append.stream, b"%d" % len(append.fields)]
        args += encode_fields(append.fields)
        if preemption is not None:
            preemption.add_work(len(append.fields))
    return args


def encode_list_locked_keys(request: groups.ListLockedKeysRequest) -> CommandArgs:
    options = _encode_options(request, after=b"AFTER", count=b"COUNT")
    return [b"XINFO", b"LOCKS", request.stream, request.group, *options]


def encode_summarize_pending(request: groups.GroupRequest) -> CommandArgs:
    return [b"XPENDING", request.stream, request.group]


def encode_list_pending(request: groups.ListPendingRequest) -> CommandArgs:
    idle = _encode_options(request, min_idle_ms=b"IDLE")
    page = [*_encode_bounds(request), _encode_argument(request.count or _DEFAULT_COUNT)]
    consumer = [request.consumer] * request.HasField("consumer")
    return [b"XPENDING", request.stream, request.group, *idle, *page, *consumer]


def _encode_claim_prefix(request: groups.ClaimRequest | groups.AutoClaimRequest) -> CommandArgs:
    return [request.stream, request.group, request.consumer, _encode_argument(request.min_idle_ms)]


def encode_claim(request: groups.ClaimRequest, preemption: Preemption | None) -> CommandArgs:
    options = _encode_options(
        request,
        idle_ms=b"IDLE",
        at_unix_ms=b"TIME",
        deliveries=b"RETRYCOUNT",
        force=b"FORCE",
        ids_only=b"JUSTID",
        last_id=b"LASTID",
        with_deliveries=b"WITHDELIVERIES",
    )
    return [
        b"XCLAIM",
        *_encode_claim_prefix(request),
        *_encode_ids(request.ids, preemption),
        *options,
    ]


def encode_auto_claim(request: groups.AutoClaimRequest) -> CommandArgs:
    options = _encode_options(
        request, count=b"COUNT", ids_only=b"JUSTID", with_deliveries=b"WITHDELIVERIES"
    )
    return [
        b"XAUTOCLAIM",
        *_encode_claim_prefix(request),
        _encode_argument(request.start),
        *options,
    ]


def encode_set_policy(policy: delivery.Policy) -> CommandArgs:
    if policy.HasField("backoff_factor") != policy.HasField("backoff_max_ms"):
        raise CommandError(b"ERR backoff_factor and backoff_max_ms must be set together")
    options = _encode_options(
        policy,
        group_pattern=b"GROUP",
        max_age_ms=b"MAXAGE",
        max_length=b"MAXLEN",
        max_bytes=b"MAXBYTES",
        acked=b"ACKED",
        redeliver_ms=b"REDELIVER",
        max_deliveries=b"MAXDELIVERIES",
        dead_letter_stream=b"DEADLETTER",
        dead_letter_suffix=b"DEADLETTERSUFFIX",
        consumer_ttl_ms=b"CONSUMERTTL",
        retry_delay_ms=b"RETRYDELAY",
        order_by=b"ORDERBY",
    )
    if policy.HasField("backoff_factor"):
        options += [
            b"BACKOFF",
            b"%.15g" % policy.backoff_factor,
            _encode_argument(policy.backoff_max_ms),
        ]
    return [b"XPOLICY", b"SET", policy.pattern, *options]


def encode_get_policy(request: delivery.GetPolicyRequest) -> CommandArgs:
    return [b"XPOLICY", b"GET", request.stream, *_encode_options(request, group=b"GROUP")]


def encode_list_policies(request: delivery.ListPoliciesRequest) -> CommandArgs:
    return [b"XPOLICY", b"LIST"]


def encode_delete_policy(request: delivery.DeletePolicyRequest) -> CommandArgs:
    return [b"XPOLICY", b"DEL", request.pattern, *_encode_options(request, group_pattern=b"GROUP")]


def encode_schedule(request: delivery.ScheduleRequest) -> CommandArgs:
    due = _encode_options(request, delay_ms=b"DELAY", at_unix_ms=b"AT")
    if not due:
        raise CommandError(b"ERR a scheduled entry needs delay_ms or at_unix_ms")
    if request.producer and not request.idempotency_key:
        raise CommandError(b"ERR a scheduled entry with a producer needs an idempotency_key")
    options = encode_idempotency_options(request, request.idempotency_key)
    return [b"XSCHEDULE", request.stream, *options, *due, *encode_fields(request.fields)]


def encode_list_scheduled(request: delivery.ListScheduledRequest) -> CommandArgs:
    return [
        b"XSCHEDULED",
        request.stream,
        *_encode_options(request, count=b"COUNT", after=b"AFTER"),
    ]


def encode_unschedule(
    request: delivery.UnscheduleRequest, preemption: Preemption | None
) -> CommandArgs:
    return [b"XUNSCHEDULE", request.stream, *_encode_ids(request.handles, preemption)]


def encode_set_recurring(schedule: delivery.RecurringSchedule) -> CommandArgs:
    options = _encode_options(
        schedule,
        every_ms=b"EVERY",
        cron=b"CRON",
        time_zone=b"TZ",
        start_unix_ms=b"START",
        catch_up_ms=b"CATCHUP",
    )
    if schedule.WhichOneof("rule") is None:
        raise CommandError(b"ERR a recurring schedule needs every_ms or cron")
    fields = encode_fields(schedule.fields)
    return [b"XRECUR", b"SET", schedule.stream, schedule.name, *options, b"FIELDS", *fields]


def encode_list_recurring(request: delivery.ListRecurringRequest) -> CommandArgs:
    options = _encode_options(request, count=b"COUNT", after=b"AFTER")
    return [b"XRECUR", b"LIST", request.stream, *options]


def encode_delete_recurring(request: delivery.DeleteRecurringRequest) -> CommandArgs:
    return [b"XRECUR", b"DEL", request.stream, request.name]


def encode_redrive(request: delivery.RedriveRequest) -> CommandArgs:
    options = _encode_options(request, start=b"START", end=b"END", count=b"COUNT")
    return [b"XREDRIVE", request.dead_letter_stream, request.stream, request.group, *options]
