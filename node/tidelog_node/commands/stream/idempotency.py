"""Idempotent appends: the key by which XADD detects a duplicate, XCFGSET and XIDMPRECORD."""

from typing import Final

from librt.strings import BytesWriter

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, FAST, WRITE, WRITE_ACCESS
from tidelog_node.commands.request import CommandSpec, TypedRequest, require_cluster_version
from tidelog_node.commands.stream.stream_lookup import require_stream
from tidelog_node.format_constants import REDIS_MAX_IDMP_DURATION_S, REDIS_MAX_IDMP_SIZE
from tidelog_node.preemptible_sort import iterate_sorted
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, create_arity_error
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.streams.policies.rules import MAX_DURATION_MS
from tidelog_node.streams.producers import DEFAULT_DURATION_S, DEFAULT_MAX_SIZE, hash_name
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2

# The values of `IdempotencyKey.ttl_ms` without IDMPTTL, and with `IDMPTTL DEFAULT`.
NO_TTL: Final = -1
DEFAULT_TTL: Final = 0
# The upper bound of IDMP-DURATION and IDMP-MAXSIZE from cluster version 2 on. They take 32 bits.
_SETTING_LIMIT: Final = 0xFFFF_FFFF


class IdempotencyKey:
    """Identifies one request of one producer, by the hashes of their IDs.

    A stream records it either in its producer's window, as Redis does, or as a retained key. A
    lookup searches both, because a retry may use another protocol, setting or cluster version.
    """

    def __init__(self, producer_hash: bytes, request_hash: bytes) -> None:
        self.producer_hash = producer_hash
        # With IDMPAUTO, it is empty until XADD executes and hashes the entry's fields.
        self.request_hash = request_hash
        self.ttl_ms = NO_TTL

    def compute_hash(self, scope: bytes = b"") -> bytes:
        """Return the key for a `RetainedKeyTable`. `scope` separates streams that share one."""
        return hash_name(self.producer_hash + self.request_hash + scope)

    def check_proposal(self, cluster_version: int) -> None:
        if self.ttl_ms != NO_TTL:
            require_cluster_version(cluster_version, VERSION_2, "IDMPTTL")

    def find_entry_id(self, context: Context, stream: Stream) -> int:
        """Return the entry ID that `stream` has recorded for this key, or -1."""
        producers = stream.get_or_create_producers()
        if producers.retained_keys.key_count:
            entry_id = producers.retained_keys.find_entry_id(self.compute_hash(), context.now_ms)
            if entry_id >= 0:
                return entry_id
        return producers.find_entry_id(self.producer_hash, self.request_hash)

    def record_entry_id(self, context: Context, stream: Stream, entry_id: int) -> None:
        producers, expiry = stream.get_or_create_producers(), context.streams.producer_expiry
        ttl_ms = self.ttl_ms
        if ttl_ms == NO_TTL:
            if producers.has_count_limit():
                expiry.record_request(stream, self.producer_hash, self.request_hash, entry_id)
                return
            ttl_ms = producers.duration_s * 1000
        elif ttl_ms == DEFAULT_TTL:
            ttl_ms = producers.get_default_ttl_ms()
        producers.added_request_count += 1
        expiry.retain_key(stream, self.compute_hash(), entry_id, ttl_ms)


def read_key_ttl(args: Arguments, key: IdempotencyKey) -> None:
    """Read the IDMPTTL option of `key`, if it is next."""
    if not args.accept_option(b"IDMPTTL", 1):
        return
    if args.accept_option(b"DEFAULT"):
        key.ttl_ms = DEFAULT_TTL
        return
    error = b"ERR IDMPTTL takes DEFAULT, or milliseconds from 1 to %d" % MAX_DURATION_MS
    key.ttl_ms = args.read_int_at_least(1, error)
    if key.ttl_ms > MAX_DURATION_MS:
        raise CommandError(error)


def read_idempotency_key(args: Arguments, is_automatic: bool) -> IdempotencyKey:
    """Read the values of XADD's IDMP option, or of IDMPAUTO if `is_automatic`, and IDMPTTL."""
    producer_id = args.read_bytes()
    if not producer_id:
        option = b"IDMPAUTO" if is_automatic else b"IDMP"
        raise CommandError(b"ERR syntax error, %b requires a non-empty producer ID" % option)
    key = IdempotencyKey(hash_name(producer_id), b"")
    if not is_automatic:
        request_id = args.read_bytes()
        if not request_id:
            raise CommandError(b"ERR syntax error, IDMP requires a non-empty idempotent ID")
        key.request_hash = hash_name(request_id)
    read_key_ttl(args, key)
    return key


def hash_fields(args: list[bytes], start: int, preemption: Preemption) -> bytes:
    """Hash the field-value pairs in `args[start:]`. Their order does not affect the result."""
    pair_hashes: list[bytes] = []
    for index in range(start, len(args), 2):
        preemption.add_work()
        pair_hashes.append(hash_name(encode_body(args[index : index + 2])))
    sorted_hashes = BytesWriter()
    for pair_hash in iterate_sorted(pair_hashes, preemption):
        preemption.add_work()
        sorted_hashes.write(pair_hash)
    return hash_name(sorted_hashes.getvalue())


@command(
    "XCFGSET key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]",
    "Set how long a stream retains IDMP request IDs, and how many for each producer.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
)
def execute_xcfgset(context: Context, args: Arguments) -> Status:
    # Redis reports a missing key before an invalid option, so this command has no parser.
    stream = require_stream(context, args.read_bytes())
    if not args.has_more():
        raise CommandError(b"ERR At least one parameter must be specified")
    duration_s: int | None = None
    max_size: int | None = None
    while args.has_more():
        if args.accept_option(b"IDMP-DURATION", 1):
            duration_s = _read_setting(
                context, args, b"IDMP-DURATION", duration_s, REDIS_MAX_IDMP_DURATION_S, b"seconds"
            )
        elif args.accept_option(b"IDMP-MAXSIZE", 1):
            max_size = _read_setting(
                context, args, b"IDMP-MAXSIZE", max_size, REDIS_MAX_IDMP_SIZE, b"entries"
            )
        else:
            raise CommandError(SYNTAX_ERROR)

    producers = stream.producers
    old_duration_s = DEFAULT_DURATION_S if producers is None else producers.duration_s
    old_max_size = DEFAULT_MAX_SIZE if producers is None else producers.max_size
    new_duration_s = old_duration_s if duration_s is None else duration_s
    new_max_size = old_max_size if max_size is None else max_size
    if new_duration_s != old_duration_s or new_max_size != old_max_size:
        stream.get_or_create_producers().configure(new_duration_s, new_max_size)
    if duration_s is not None and context.cluster_version >= VERSION_2:
        stream.get_or_create_producers().is_duration_set = True
    return OK


def _read_setting(
    context: Context,
    args: Arguments,
    option: bytes,
    previous_value: int | None,
    redis_maximum: int,
    unit: bytes,
) -> int:
    """Read the value of `option`. `previous_value` is None unless the option is repeated."""
    if previous_value is not None:
        raise CommandError(b"ERR %b specified multiple times" % option)
    value = args.read_int()
    # A value below 1 gets Redis's error text at every cluster version.
    is_extended = value >= 1 and context.cluster_version >= VERSION_2
    maximum = _SETTING_LIMIT if is_extended else redis_maximum
    if not 1 <= value <= maximum:
        raise CommandError(b"ERR %b must be between 1 and %d %b" % (option, maximum, unit))
    return value


class RecordIdempotencyKeyRequest(TypedRequest):
    """A parsed XIDMPRECORD."""

    def __init__(self, key: bytes, idempotency_key: IdempotencyKey, entry_id: int) -> None:
        super().__init__()
        self.key = key
        self.idempotency_key = idempotency_key
        self.entry_id = entry_id

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        self.idempotency_key.check_proposal(cluster_version)


def parse_xidmprecord(args: Arguments) -> RecordIdempotencyKeyRequest:
    # Redis has no option here, and reports extra arguments before any other error.
    option_args = args.values[args.index + 4 :]
    if option_args and (len(option_args) != 2 or option_args[0].upper() != b"IDMPTTL"):
        raise create_arity_error(args.command_name)
    key = args.read_bytes()
    producer_id = args.read_bytes()
    request_id = args.read_bytes()
    entry_id = args.read_id()
    if not producer_id:
        raise CommandError(b"ERR producer ID must be non-empty")
    if not request_id:
        raise CommandError(b"ERR idempotent ID must be non-empty")
    idempotency_key = IdempotencyKey(hash_name(producer_id), hash_name(request_id))
    read_key_ttl(args, idempotency_key)
    return RecordIdempotencyKeyRequest(key, idempotency_key, entry_id)


@command(
    "XIDMPRECORD key producer request id [IDMPTTL ms|DEFAULT]",
    "Record an existing entry as the result of a producer's request, for IDMP.",
    "stream",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    parse=parse_xidmprecord,
)
def execute_xidmprecord(context: Context, request: RecordIdempotencyKeyRequest) -> Status:
    stream = require_stream(context, request.key)
    if not stream.contains(request.entry_id):
        raise CommandError(b"ERR No such message in stream")
    recorded_id = request.idempotency_key.find_entry_id(context, stream)
    if recorded_id < 0:
        request.idempotency_key.record_entry_id(context, stream, request.entry_id)
    elif recorded_id != request.entry_id:
        raise CommandError(b"ERR IID already exists for this producer with a different stream ID")
    return OK


SPECS: Final[list[CommandSpec]] = [execute_xcfgset, execute_xidmprecord]
