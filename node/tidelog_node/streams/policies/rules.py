"""Parses the arguments of XPOLICY SET into a policy, and derives a group's deadlines from it."""

from typing import Final

from mypy_extensions import i64

from tidelog_node.format_constants import MAX_DISTINCT_DELIVERY_COUNT
from tidelog_node.keyspace.slots import get_slot
from tidelog_node.protocol.arguments import MAX_INT, Arguments, format_argument, parse_int
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.pending_range import (
    FATAL,
    NEVER,
    REDRIVEN,
    RELEASED,
    DeadlineRule,
    PendingRange,
    add_saturating,
)
from tidelog_node.streams.policies.patterns import PolicyPattern

# The value of an absent option. It is an integer because every append compares the limits.
UNSET: Final = -1
MAX_DURATION_MS: Final = 100 * 366 * 24 * 3600 * 1000
MAX_NAME_BYTES: Final = 1024
# Factors are integer thousandths, because floating-point results may differ between replicas.
_FACTOR_SCALE: Final = 1000
_MAX_FACTOR: Final = 1000

# The number of values that follow each option.
_STREAM_OPTIONS: Final = {b"MAXAGE": 1, b"MAXLEN": 1, b"MAXBYTES": 1, b"ACKED": 0}
_GROUP_OPTIONS: Final = {
    b"REDELIVER": 1,
    b"RETRYDELAY": 1,
    b"BACKOFF": 2,
    b"MAXDELIVERIES": 1,
    b"DEADLETTER": 1,
    b"DEADLETTERSUFFIX": 1,
    b"CONSUMERTTL": 1,
    b"ORDERBY": 1,
}
_VERSION_2_OPTIONS: Final = (b"RETRYDELAY", b"ORDERBY", b"DEADLETTERSUFFIX")


class Policy:
    """A parsed XPOLICY SET: a stream policy if `group_pattern` is None, else a group policy."""

    def __init__(self, args: list[bytes]) -> None:
        """`args` starts with the key pattern. Raise CommandError if it is invalid."""
        self.args = args
        self.pattern = _validate_name(args[0])
        self.group_pattern: bytes | None = None
        if len(args) > 2 and args[1].upper() == b"GROUP":
            self.group_pattern = _validate_name(args[2])
            options = _read_options(Arguments(args, 3), _GROUP_OPTIONS)
        else:
            options = _read_options(Arguments(args, 1), _STREAM_OPTIONS)

        self.max_age_ms = _parse_int_option(options, b"MAXAGE", MAX_DURATION_MS)
        self.max_length = _parse_int_option(options, b"MAXLEN", MAX_INT)
        self.max_bytes = _parse_int_option(options, b"MAXBYTES", MAX_INT)
        self.is_acked = b"ACKED" in options

        self.redeliver_ms = _parse_int_option(options, b"REDELIVER", MAX_DURATION_MS)
        self.retry_delay_ms = _parse_int_option(options, b"RETRYDELAY", MAX_DURATION_MS, 0)
        self.backoff_thousandths = UNSET
        self.backoff_max_ms = _parse_int_option(options, b"BACKOFF", MAX_DURATION_MS)
        self.max_deliveries = _parse_int_option(
            options, b"MAXDELIVERIES", MAX_DISTINCT_DELIVERY_COUNT
        )
        self.dead_letter_key: bytes | None = None
        self.consumer_ttl_ms = _parse_int_option(options, b"CONSUMERTTL", MAX_DURATION_MS)
        if b"BACKOFF" in options:
            self.backoff_thousandths = _parse_factor(options[b"BACKOFF"][0])
            self._check_backoff()
        self.dead_letter_suffix: bytes | None = None
        if b"DEADLETTERSUFFIX" in options:
            self.dead_letter_suffix = _validate_name(options[b"DEADLETTERSUFFIX"][0])
            if b"DEADLETTER" in options or not self.dead_letter_suffix:
                raise CommandError(b"ERR DEADLETTERSUFFIX replaces DEADLETTER, and cannot be empty")
        elif b"DEADLETTER" in options:
            self.dead_letter_key = _validate_name(options[b"DEADLETTER"][0])
        elif self.max_deliveries != UNSET:
            raise CommandError(b"ERR MAXDELIVERIES needs DEADLETTER")
        self.order_field: bytes | None = None
        if b"ORDERBY" in options:
            self.order_field = _validate_name(options[b"ORDERBY"][0])
            if not self.order_field:
                raise CommandError(b"ERR ORDERBY needs a field name that is not empty")
        retry_delay_ms = self.retry_delay_ms
        if retry_delay_ms == UNSET and b"BACKOFF" in options:
            retry_delay_ms = self.redeliver_ms
        # The durations after each delivery, extended on demand.
        self._timeouts_ms = [self.redeliver_ms]
        self._retry_delays_ms = [max(retry_delay_ms, 0)]

    def needs_version_2(self) -> bool:
        return self.retry_delay_ms != UNSET or self.order_field is not None

    def check_dead_letter_slot(self) -> None:
        """Raise CROSSSLOT unless every stream that matches is in its dead-letter stream's slot."""
        key = self.dead_letter_key
        if key is not None and PolicyPattern(self.pattern).find_common_slot() != get_slot(key):
            raise CommandError(
                b"CROSSSLOT the dead-letter stream '%b' must be in the slot of every stream that "
                b"matches '%b'; use DEADLETTERSUFFIX, or start both with the same hash tag"
                % (format_argument(key), format_argument(self.pattern))
            )

    def get_timeout_ms(self, delivery_count: int) -> int:
        """Return the redelivery timeout of an entry that was delivered `delivery_count` times."""
        return self._apply_backoff(self._timeouts_ms, delivery_count)

    def get_retry_delay_ms(self, delivery_count: int) -> int:
        """Return how long an entry waits after delivery number `delivery_count` has failed."""
        return self._apply_backoff(self._retry_delays_ms, delivery_count)

    def _apply_backoff(self, durations_ms: list[int], delivery_count: int) -> int:
        clamped_count = max(1, min(delivery_count, MAX_DISTINCT_DELIVERY_COUNT))
        while len(durations_ms) < clamped_count and durations_ms[-1] < self.backoff_max_ms:
            next_ms = -(-durations_ms[-1] * self.backoff_thousandths // _FACTOR_SCALE)
            durations_ms.append(min(next_ms, self.backoff_max_ms))
        return durations_ms[min(clamped_count, len(durations_ms)) - 1]

    def _check_backoff(self) -> None:
        if self.retry_delay_ms > 0:
            if self.backoff_max_ms < self.retry_delay_ms:
                raise CommandError(b"ERR the longest wait of BACKOFF is less than RETRYDELAY")
        elif self.redeliver_ms == UNSET:
            raise CommandError(b"ERR BACKOFF needs REDELIVER")
        elif self.backoff_max_ms < self.redeliver_ms:
            raise CommandError(b"ERR the longest wait of BACKOFF is less than REDELIVER")

    def format_backoff_factor(self) -> bytes | None:
        if self.backoff_thousandths == UNSET:
            return None
        return (
            (b"%d.%03d" % divmod(self.backoff_thousandths, _FACTOR_SCALE)).rstrip(b"0").rstrip(b".")
        )


class GroupRules:
    """The effective policy of one group of one stream.

    `dead_letter_key` is None if the policy has none, or if it would create a cycle.
    """

    def __init__(self, policy: Policy | None, dead_letter_key: bytes | None) -> None:
        self.policy = policy
        self.dead_letter_key = dead_letter_key
        self.consumer_ttl_ms = UNSET if policy is None else policy.consumer_ttl_ms
        self.order_field = None if policy is None else policy.order_field
        # An entry with this delivery count is not redelivered.
        self.max_delivery_count: i64 = FATAL
        if policy is not None and policy.max_deliveries != UNSET:
            self.max_delivery_count = policy.max_deliveries
        self.redelivery_deadline = DeliveryTimeout(policy, 0, self.max_delivery_count - 1)
        self.dead_letter_deadline = DeliveryTimeout(
            policy, self.max_delivery_count, -1 if dead_letter_key is None else FATAL
        )


class DeliveryTimeout(DeadlineRule):
    """Computes when a delivery times out, for delivery counts within inclusive bounds."""

    def __init__(self, policy: Policy | None, min_count: i64, max_count: i64) -> None:
        self._timeout_policy = (
            policy if policy is not None and policy.redeliver_ms != UNSET else None
        )
        # A released entry is due at once for dead-lettering. It is due for redelivery only if the
        # policy has an option that relies on that.
        self._is_released_due = min_count > 0 or (
            policy is not None and (policy.redeliver_ms != UNSET or policy.needs_version_2())
        )
        self._min_delivery_count = min_count
        self._max_delivery_count = max_count

    def get_due_ms(self, run: PendingRange) -> i64:
        if (
            run.delivery_count < self._min_delivery_count
            or run.delivery_count > self._max_delivery_count
        ):
            return NEVER
        if run.time_ms == REDRIVEN:
            return 0
        if run.time_ms == RELEASED:
            return 0 if self._is_released_due else NEVER
        if run.is_delayed():
            return run.time_ms
        policy = self._timeout_policy
        return (
            NEVER
            if policy is None
            else add_saturating(run.time_ms, policy.get_timeout_ms(run.delivery_count))
        )


NO_RULES: Final = GroupRules(None, None)


def _validate_name(name: bytes) -> bytes:
    if len(name) > MAX_NAME_BYTES:
        raise CommandError(
            b"ERR a policy's patterns and keys hold at most %d bytes" % MAX_NAME_BYTES
        )
    return name


def _read_options(args: Arguments, value_counts: dict[bytes, int]) -> dict[bytes, list[bytes]]:
    """Return the values of each option by its name in upper case."""
    options: dict[bytes, list[bytes]] = {}
    while args.has_more():
        argument = args.read_bytes()
        name = argument.upper()
        if name not in value_counts:
            raise CommandError(_format_option_error(argument))
        if name in options:
            raise CommandError(b"ERR %b is given twice" % name)
        expected = b"a value" if value_counts[name] == 1 else b"a factor and a longest wait"
        options[name] = args.read_list(value_counts[name], b"ERR %b needs %b" % (name, expected))
    if not options:
        # The reply must be the same on every node of a cluster that is being upgraded.
        names = [name for name in value_counts if name not in _VERSION_2_OPTIONS]
        raise CommandError(b"ERR a policy needs at least one of " + b", ".join(names))
    return options


def _format_option_error(argument: bytes) -> bytes:
    name = argument.upper()
    if name == b"GROUP":
        return b"ERR GROUP and its pattern come right after the key pattern"
    if name in _GROUP_OPTIONS:
        return b"ERR %b applies to groups: put GROUP and a pattern after the key pattern" % name
    if name in _STREAM_OPTIONS:
        return b"ERR %b applies to streams: set it without GROUP" % name
    return b"ERR unknown XPOLICY option '%b'" % format_argument(argument)


def _parse_int_option(
    options: dict[bytes, list[bytes]], name: bytes, max_value: int, min_value: int = 1
) -> int:
    if name not in options:
        return UNSET
    error = b"ERR %b takes an integer from %d to %d" % (name, min_value, max_value)
    value = parse_int(options[name][-1], error)
    if value < min_value or value > max_value:
        raise CommandError(error)
    return value


def _parse_factor(text: bytes) -> int:
    """Return the BACKOFF factor in thousandths. Further decimals are truncated."""
    integer_part, _, decimals = text.partition(b".")
    if len(integer_part) <= 4 and integer_part.isdigit() and (decimals.isdigit() or not decimals):
        thousandths = int(integer_part + (decimals[:3] + b"000")[:3])
        if _FACTOR_SCALE <= thousandths <= _MAX_FACTOR * _FACTOR_SCALE:
            return thousandths
    raise CommandError(b"ERR the factor of BACKOFF is a number from 1 to %d" % _MAX_FACTOR)
