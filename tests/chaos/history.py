"""The history that the clients observed, and its invariants. IDs are (ms, seq) tuples."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

NO_ID = (0, 0)


@dataclass
class AppendRecord:
    # (producer, sequence number): unique, and stored in the entry.
    token: tuple
    # The highest ID that any client had observed before this append was sent.
    min_id: tuple
    id: tuple | None = None
    # The cluster replied that it was not executed. Without this or an ID, the outcome is unknown.
    is_rejected: bool = False


@dataclass
class History:
    appends: list = field(default_factory=list)
    # (highest ID observed before the read, last ID returned) for each successful read.
    reads: list = field(default_factory=list)
    # The ID of each entry that XREADGROUP delivered as new.
    deliveries: list = field(default_factory=list)
    acks_sent: set = field(default_factory=set)
    acks_confirmed: set = field(default_factory=set)
    # For each blocking reader, the (ID, token) pairs that it received from the start.
    tails: list = field(default_factory=list)


@dataclass
class FinalState:
    """The stream and its group on one node, after all faults are healed."""

    entries: list  # Of (ID, token).
    pending: set
    last_delivered: tuple


def find_violations(history, final_state):
    """Return {violation: examples}, which is empty if every invariant holds."""
    id_by_token = {token: entry_id for entry_id, token in final_state.entries}
    ids = {entry_id for entry_id, _ in final_state.entries}
    sent = {append.token for append in history.appends}
    acknowledged = [append for append in history.appends if append.id]
    delivered = set(history.deliveries)
    by_producer = sorted(id_by_token.items())
    examples_by_invariant = {
        "acknowledged entries were lost": [
            append for append in acknowledged if id_by_token.get(append.token) != append.id
        ],
        "entries were stored twice": _find_duplicates(token for _, token in final_state.entries),
        "entries that no client sent were stored": sorted(id_by_token.keys() - sent),
        "rejected entries were stored": [
            append
            for append in history.appends
            if append.is_rejected and append.token in id_by_token
        ],
        "IDs decreased": [append for append in acknowledged if append.id <= append.min_id]
        + [pair for pair in pairwise(final_state.entries) if pair[0][0] >= pair[1][0]],
        "a producer's entries changed order": [
            (first, second)
            for first, second in pairwise(
                _filter_by_token(by_producer, {append.token for append in acknowledged})
            )
            if first[0][0] == second[0][0] and first[1] > second[1]
        ],
        "reads were stale": [
            (min_id, last_id) for min_id, last_id in history.reads if last_id < min_id
        ],
        "reads returned entries that were later lost": [
            last_id for _, last_id in history.reads if last_id != NO_ID and last_id not in ids
        ]
        + sorted(delivered - ids),
        "blocking readers missed entries or received extra ones": [
            tail[-1] for tail in history.tails if tail != final_state.entries[: len(tail)]
        ],
        "entries were delivered twice as new": _find_duplicates(history.deliveries),
        "the group's position decreased": [
            entry_id for entry_id in delivered if entry_id > final_state.last_delivered
        ],
        "acks were lost": sorted(history.acks_confirmed & final_state.pending),
        "entries left the pending list without an ack": sorted(
            {entry_id for entry_id in ids if entry_id <= final_state.last_delivered}
            - final_state.pending
            - history.acks_sent
        ),
    }
    return {
        invariant: examples for invariant, examples in examples_by_invariant.items() if examples
    }


def _find_duplicates(items):
    return [item for item, count in Counter(items).items() if count > 1]


def _filter_by_token(pairs, tokens):
    return [pair for pair in pairs if pair[0] in tokens]
