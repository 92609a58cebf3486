"""The union, intersection and difference of sorted sets. A set counts as one with scores of 1."""

from math import isnan
from typing import Final, final

from librt.vecs import append, vec

from tidelog_node.commands.collection_reads import (
    REPLY_ITEM_BYTES,
    estimate_read_cost,
)
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    DENY_OOM,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
)
from tidelog_node.commands.request import (
    LONG_READ_KEY_COUNT,
    CommandSpec,
    TypedRequest,
    append_prefetch_keys,
)
from tidelog_node.commands.sorted_sets.elements import (
    CopiedElements,
    build_elements_reply,
)
from tidelog_node.commands.stream.repeat_limits import create_repeat_error, find_repeated_argument
from tidelog_node.datatypes.set import SetValue
from tidelog_node.datatypes.sorted_set import (
    MAX_LITERAL_ITEM_BYTES,
    SortedSetValue,
    decode_score,
    encode_score,
)
from tidelog_node.preemptible_sort import sort_names
from tidelog_node.protocol.arguments import (
    SYNTAX_ERROR,
    WRONG_TYPE,
    Arguments,
    format_argument,
)
from tidelog_node.protocol.double import parse_double
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.versions import VERSION_2

_AGGREGATES: Final = (b"SUM", b"MIN", b"MAX", b"COUNT")
# Loading more keys than this to estimate the cost of a read would itself take long.
_MAX_ESTIMATED_KEY_COUNT: Final = 1000
_SET_MEMBER_SCORE: Final = encode_score(1.0)


class CombineRequest(TypedRequest):
    """ZUNION, ZINTER, ZDIFF or one of their variants. `operation` is one of those three names."""

    def __init__(self, operation: str, destination: bytes, keys: list[bytes]) -> None:
        super().__init__()
        self.operation = operation
        self.destination = destination
        self.keys = keys
        self.weights = [1.0] * len(keys)
        self.aggregate = b"SUM"
        self.with_scores = False
        self.limit = 0

    def collect_prefetch_keys(self, keys: list[bytes]) -> None:
        append_prefetch_keys(keys, self.keys)

    def needs_snapshot(self, context: Context) -> bool:
        if self.is_write or len(self.keys) > _MAX_ESTIMATED_KEY_COUNT:
            return not self.is_write
        return sum(estimate_read_cost(context, key) for key in self.keys) > LONG_READ_KEY_COUNT


def _read_source_keys(args: Arguments, command_name: bytes) -> list[bytes]:
    key_count = args.read_int()
    if key_count < 1:
        raise CommandError(b"ERR at least 1 input key is needed for '%b' command" % command_name)
    return args.read_list(key_count)


def find_combination_keys(args: list[bytes]) -> list[bytes]:
    name = args[0].lower()
    start = 2 if name.endswith(b"store") else 1
    return args[1:start] + _read_source_keys(Arguments(args, start), name)


def parse_combination(args: Arguments) -> CombineRequest:
    name = args.command_name
    destination = args.read_bytes() if name.endswith("store") else b""
    keys = _read_source_keys(args, name.encode())
    request = CombineRequest(name.removesuffix("store").removesuffix("card"), destination, keys)
    # Each repetition would be another pass over the whole set.
    repeated_key = find_repeated_argument(keys, args)
    if repeated_key is not None:
        raise create_repeat_error(name.upper().encode(), format_argument(repeated_key))
    try:
        while args.has_more():
            _read_option(args, request)
    except CommandError as error:
        request.deferred_error = error.text
    return request


def _read_option(args: Arguments, request: CombineRequest) -> None:
    name = args.command_name
    has_weights = request.operation != "zdiff" and name != "zintercard"
    if has_weights and args.accept_option(b"WEIGHTS", len(request.keys)):
        error = b"ERR weight value is not a float"
        request.weights = [parse_double(args.read_bytes(), error) for _ in request.keys]
    elif has_weights and args.accept_option(b"AGGREGATE", 1):
        request.aggregate = args.read_keyword()
        if request.aggregate not in _AGGREGATES:
            raise CommandError(SYNTAX_ERROR)
    elif name == request.operation and args.accept_option(b"WITHSCORES"):
        request.with_scores = True
    elif name == "zintercard" and args.accept_option(b"LIMIT", 1):
        request.limit = args.read_int_at_least(0, b"ERR LIMIT can't be negative")
    else:
        raise CommandError(SYNTAX_ERROR)


@final
class _Batch:
    """Distinct members, and the score of each."""

    def __init__(self) -> None:
        self.members: list[bytes] = []
        self.scores = vec[float]()

    def add_member(self, member: bytes, score: float) -> None:
        self.members.append(member)
        self.scores = append(self.scores, score)


class _Operand:
    """One input of an operation. Its value is loaded for each batch, so the cache stays bounded."""

    def __init__(self, context: Context, key: bytes, weight: float, counts_only: bool) -> None:
        self._context = context
        self._key = key
        self._weight = weight
        self._counts_only = counts_only
        value = self._load_value()
        self.count = 0
        if isinstance(value, SortedSetValue):
            self.count = int(value.tree.count)
        elif isinstance(value, SetValue):
            self.count = value.count
        # Whether `read_batch` may be called, and its rank in a sorted set or its cursor in a set.
        self.has_more = self.count > 0
        self._cursor = 0

    def read_batch(self) -> _Batch:
        """Return the next members and their weighted scores, with 0 in place of NaN."""
        value = self._load_value()
        batch = _Batch()
        if isinstance(value, SortedSetValue):
            for item in value.tree.read_run(self._cursor, self.count):
                score = _replace_nan(self._apply_weight(decode_score(item)))
                batch.add_member(value.load_member(item), score)
                self._cursor += 1
                if len(item) > MAX_LITERAL_ITEM_BYTES:
                    break  # A long member ends its batch.
            self.has_more = self._cursor < self.count
        elif value is not None:
            self._cursor, members = value.export_batch(self._cursor)
            for member in members:
                batch.add_member(member, self._apply_weight(1.0))
            self.has_more = self._cursor != 0
        self._context.preemption.add_work(len(batch.members))
        return batch

    def filter_batch(self, batch: _Batch, request: CombineRequest) -> _Batch:
        """Subtract this operand from `batch`, or intersect the two, as `request` specifies."""
        value = self._load_value()
        self._context.preemption.add_work(len(batch.members))
        is_difference = request.operation == "zdiff"
        result = _Batch()
        for index, member in enumerate(batch.members):
            total, score = batch.scores[index], _find_score(value, member)
            if is_difference and score is None:
                result.add_member(member, total)
            elif not is_difference and score is not None:
                weighted_score = self._apply_weight(decode_score(score))
                result.add_member(
                    member, _aggregate_scores(request.aggregate, total, weighted_score)
                )
        return result

    def _apply_weight(self, score: float) -> float:
        return self._weight if self._counts_only else self._weight * score

    def _load_value(self) -> SortedSetValue | SetValue | None:
        context = self._context
        context.preemption.add_work()
        context.keyspace.evict_values()
        value = context.keyspace.get(context.db, self._key)
        if value is None or isinstance(value, (SortedSetValue, SetValue)):
            return value
        raise CommandError(WRONG_TYPE)


def _find_score(value: SortedSetValue | SetValue | None, member: bytes) -> bytes | None:
    if isinstance(value, SortedSetValue):
        return value.get_score(member)
    return _SET_MEMBER_SCORE if value is not None and value.has_member(member) else None


def _replace_nan(score: float) -> float:
    return 0.0 if isnan(score) else score


def _aggregate_scores(aggregate: bytes, total: float, score: float) -> float:
    if aggregate == b"MIN":
        return score if score < total else total
    if aggregate == b"MAX":
        return score if score > total else total
    return _replace_nan(total + score)


def _open_operands(context: Context, request: CombineRequest) -> list[_Operand]:
    counts_only = request.aggregate == b"COUNT"
    operands = [
        _Operand(context, key, request.weights[index], counts_only)
        for index, key in enumerate(request.keys)
    ]
    request.raise_deferred_error()
    if request.operation != "zdiff" and len(operands) > 1:
        # Redis adds the scores in this order too, which decides their rounding.
        operands.sort(key=_get_operand_count)
    return operands


def _get_operand_count(operand: _Operand) -> int:
    return operand.count


def _filter_batch(request: CombineRequest, batch: _Batch, operands: list[_Operand]) -> _Batch:
    for index in range(1, len(operands)):
        if not batch.members:
            break
        batch = operands[index].filter_batch(batch, request)
    return batch


def _combine_operands(
    context: Context, request: CombineRequest, result: CopiedElements | None
) -> list[bytes]:
    """Return the sorted elements. Their size is charged to `result`, or without it to the reply."""
    operands = _open_operands(context, request)
    is_union = request.operation == "zunion"
    # The partial scores of a union. The members of its last operand need not be kept here.
    scores: dict[bytes, float] = {}
    elements: list[bytes] = []
    for index in range(len(operands) if is_union else 1):
        source, is_last = operands[index], not is_union or index == len(operands) - 1
        while source.has_more:
            batch = source.read_batch()
            if not is_union:
                batch = _filter_batch(request, batch, operands)
            for member_index, member in enumerate(batch.members):
                score = batch.scores[member_index]
                total = scores.get(member) if scores else None
                if total is not None:
                    scores[member] = _aggregate_scores(request.aggregate, total, score)
                    continue
                if result is None:
                    context.reply_limit.charge_read(2 * REPLY_ITEM_BYTES + len(member))
                else:
                    result.reserve(member)
                if is_last:
                    elements.append(encode_score(score) + member)
                else:
                    scores[member] = score
    while scores:
        context.preemption.add_work()
        member, score = scores.popitem()
        elements.append(encode_score(score) + member)
    scores.clear()  # An emptied dictionary keeps its table.
    return sort_names(elements, context.preemption)


def _read_combination(context: Context, request: CombineRequest) -> Reply:
    elements = _combine_operands(context, request, None)
    return build_elements_reply(context, elements, request.with_scores)


def _store_combination(context: Context, request: CombineRequest) -> int:
    result = CopiedElements(context)
    result.elements = _combine_operands(context, request, result)
    return result.replace_key(request.destination)


@command(
    "ZUNION numkeys key [key ...] [WEIGHTS weight [weight ...]] "
    "[AGGREGATE SUM|MIN|MAX|COUNT] [WITHSCORES]",
    "Return the union of sorted sets.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zunion(context: Context, request: CombineRequest) -> Reply:
    return _read_combination(context, request)


@command(
    "ZUNIONSTORE destkey numkeys key [key ...] [WEIGHTS weight [weight ...]] "
    "[AGGREGATE SUM|MIN|MAX|COUNT]",
    "Store the union of sorted sets.",
    "sortedset",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zunionstore(context: Context, request: CombineRequest) -> int:
    return _store_combination(context, request)


@command(
    "ZINTER numkeys key [key ...] [WEIGHTS weight [weight ...]] "
    "[AGGREGATE SUM|MIN|MAX|COUNT] [WITHSCORES]",
    "Return the intersection of sorted sets.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zinter(context: Context, request: CombineRequest) -> Reply:
    return _read_combination(context, request)


@command(
    "ZINTERSTORE destkey numkeys key [key ...] [WEIGHTS weight [weight ...]] "
    "[AGGREGATE SUM|MIN|MAX|COUNT]",
    "Store the intersection of sorted sets.",
    "sortedset",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zinterstore(context: Context, request: CombineRequest) -> int:
    return _store_combination(context, request)


@command(
    "ZDIFF numkeys key [key ...] [WITHSCORES]",
    "Return the members of a sorted set that none of the others has.",
    "sortedset",
    READ | LARGE_REPLY,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zdiff(context: Context, request: CombineRequest) -> Reply:
    return _read_combination(context, request)


@command(
    "ZDIFFSTORE destkey numkeys key [key ...]",
    "Store the members of a sorted set that none of the others has.",
    "sortedset",
    WRITE | DENY_OOM,
    access=READ_WRITE_ACCESS,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zdiffstore(context: Context, request: CombineRequest) -> int:
    return _store_combination(context, request)


@command(
    "ZINTERCARD numkeys key [key ...] [LIMIT count]",
    "Count the members of an intersection.",
    "sortedset",
    READ,
    parse=parse_combination,
    keys=find_combination_keys,
    since=VERSION_2,
)
def execute_zintercard(context: Context, request: CombineRequest) -> int:
    operands, count = _open_operands(context, request), 0
    while operands[0].has_more:
        count += len(_filter_batch(request, operands[0].read_batch(), operands).members)
        if 0 < request.limit <= count:
            return request.limit
    return count


SPECS: Final[list[CommandSpec]] = [
    execute_zunion,
    execute_zunionstore,
    execute_zinter,
    execute_zinterstore,
    execute_zdiff,
    execute_zdiffstore,
    execute_zintercard,
]
