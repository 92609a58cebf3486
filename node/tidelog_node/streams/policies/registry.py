"""The policies of one database, and the lookup of those that apply to a stream or a group."""

from hashlib import sha256
from typing import Final

from xxhash import xxh3_128

from tidelog_node.format_constants import MAX_POLICIES
from tidelog_node.keyspace.layout import POLICIES, pack_u8
from tidelog_node.keyspace.slots import append_in_slot
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.protocol.replies import CommandError
from tidelog_node.storage.overlay import Overlay
from tidelog_node.streams.policies.patterns import PatternIndex, PolicyPattern
from tidelog_node.streams.policies.rules import NO_RULES, GroupRules, Policy

_ALL_GROUPS: Final = b"*"


class _IndexedPolicy:
    """A policy with its compiled patterns."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.key_pattern = PolicyPattern(policy.pattern)
        self.group_pattern = PolicyPattern(policy.group_pattern or b"")


def _get_rank(entry: _IndexedPolicy) -> tuple[tuple[int, int, bytes], tuple[int, int, bytes]]:
    return entry.key_pattern.rank, entry.group_pattern.rank


class _GroupPolicies:
    """The group policies that share a key pattern."""

    def __init__(self, preemption: Preemption) -> None:
        self.entries: dict[bytes, _IndexedPolicy] = {}
        self.index = PatternIndex(preemption)

    def get_targets(self) -> list[bytes]:
        """Return the dead-letter keys, except those of policies that `GROUP *` overrides."""
        catch_all = self.entries.get(_ALL_GROUPS)
        return [
            entry.policy.dead_letter_key
            for entry in self.entries.values()
            if entry.policy.dead_letter_key is not None
            and (catch_all is None or entry.group_pattern.rank <= catch_all.group_pattern.rank)
        ]


class PolicyRegistry:
    """Stores and indexes the policies of one database.

    They are loaded on first use, because most read snapshots never need them.
    """

    def __init__(self, records: Overlay, db: int) -> None:
        # Incremented whenever a key's policies may have changed. It is not replicated.
        self.epoch = 0
        self._records = records
        self._preemption = records.preemption
        self._prefix = POLICIES + pack_u8(db) + b"p"
        # The record that holds the scan cursor of an unfinished reconciliation.
        self.cursor_key = POLICIES + pack_u8(db) + b"c"
        self._is_loaded = False
        self._entries: dict[tuple[bytes, bytes | None], _IndexedPolicy] = {}
        self._stream_policy_count = 0
        # The key patterns of stream policies, and of group policies.
        self._stream_index = PatternIndex(self._preemption)
        self._group_index = PatternIndex(self._preemption)
        self._group_policies: dict[bytes, _GroupPolicies] = {}
        # How many policies name each dead-letter key.
        self._target_counts: dict[bytes, int] = {}

    def list_sorted(self) -> list[Policy]:
        """Return the stream policies and then the group policies, each in order of precedence."""
        self._load_policies()
        ranked_policies = [entry.policy for entry in sorted(self._entries.values(), key=_get_rank)]
        stream_policies = [policy for policy in ranked_policies if policy.group_pattern is None]
        return stream_policies + [
            policy for policy in ranked_policies if policy.group_pattern is not None
        ]

    def compute_digest(self) -> bytes:
        """Return a hash that is equal on two shards if their policies are."""
        hasher = xxh3_128()
        for _, record in self._records.scan_prefix(self._prefix):
            hasher.update(record)
        return hasher.digest()

    def has_stream_policy(self) -> bool:
        self._load_policies()
        return self._stream_policy_count > 0

    def has_matching_policy(self, key: bytes) -> bool:
        self._load_policies()
        return bool(self._stream_index.find_matches(key) or self._group_index.find_matches(key))

    def find_stream_policy(self, key: bytes) -> Policy | None:
        matches = self._stream_index.find_matches(key) if self.has_stream_policy() else []
        return self._entries[matches[0].text, None].policy if matches else None

    def find_group_rules(self, key: bytes, group: bytes) -> GroupRules:
        self._load_policies()
        for key_pattern in self._group_index.find_matches(key):
            candidates = self._group_policies[key_pattern.text]
            matches = candidates.index.find_matches(group)
            if matches:
                policy = candidates.entries[matches[0].text].policy
                target = policy.dead_letter_key
                if target is not None and self._is_reachable(target, key, False):
                    target = None
                suffix = policy.dead_letter_suffix
                # A dead-letter stream gets no derived one, so no cycle can include a suffix.
                if suffix is not None and not key.endswith(suffix):
                    target = None if key in self._target_counts else append_in_slot(key, suffix)
                return GroupRules(policy, target)
        return NO_RULES

    def is_dead_letter_target(self, key: bytes) -> bool:
        """Return whether `key` is the DEADLETTER key of any policy."""
        self._load_policies()
        return key in self._target_counts

    def set(self, policy: Policy) -> None:
        self._load_policies()
        source, target = PolicyPattern(policy.pattern).exact_name, policy.dead_letter_key
        if source is not None and target is not None and self._is_reachable(target, source, True):
            raise CommandError(b"ERR dead letters would loop back to the stream they came from")
        is_new = (policy.pattern, policy.group_pattern) not in self._entries
        if is_new and len(self._entries) >= MAX_POLICIES:
            raise CommandError(b"ERR a database holds at most %d policies" % MAX_POLICIES)
        self.store(policy)

    def store(self, policy: Policy) -> None:
        """Like `set`, without its checks."""
        self.delete(policy.pattern, policy.group_pattern)
        self.epoch += 1
        self._index_policy(_IndexedPolicy(policy))
        self._records.put(self._get_record_key(policy), encode_body(policy.args))

    def delete(self, pattern: bytes, group_pattern: bytes | None) -> bool:
        self._load_policies()
        entry = self._entries.pop((pattern, group_pattern), None)
        if entry is None:
            return False
        self.epoch += 1
        if group_pattern is None:
            self._stream_policy_count -= 1
            self._stream_index.remove(entry.key_pattern)
        else:
            group_policies = self._group_policies[pattern]
            group_policies.index.remove(group_policies.entries.pop(group_pattern).group_pattern)
            if not group_policies.entries:
                del self._group_policies[pattern]
                self._group_index.remove(entry.key_pattern)
        self._records.delete(self._get_record_key(entry.policy))
        self._adjust_target_count(entry.policy, -1)
        return True

    def _load_policies(self) -> None:
        if not self._is_loaded:
            for _, record in self._records.scan_prefix(self._prefix):
                self._index_policy(_IndexedPolicy(Policy(decode_body(record))))
            self._is_loaded = True

    def _index_policy(self, entry: _IndexedPolicy) -> None:
        pattern, group_pattern = entry.policy.pattern, entry.policy.group_pattern
        self._entries[pattern, group_pattern] = entry
        if group_pattern is None:
            self._stream_policy_count += 1
            self._stream_index.add(entry.key_pattern)
        else:
            group_policies = self._group_policies.get(pattern)
            if group_policies is None:
                group_policies = self._group_policies[pattern] = _GroupPolicies(self._preemption)
                self._group_index.add(entry.key_pattern)
            group_policies.entries[group_pattern] = entry
            group_policies.index.add(entry.group_pattern)
        self._adjust_target_count(entry.policy, 1)

    def _adjust_target_count(self, policy: Policy, delta: int) -> None:
        key = policy.dead_letter_key
        if key is not None:
            count = self._target_counts.pop(key, 0) + delta
            if count:
                self._target_counts[key] = count

    def _is_reachable(self, source_key: bytes, target_key: bytes, is_exact_only: bool) -> bool:
        """Return whether a chain of DEADLETTER policies leads from `source_key` to `target_key`.

        With `is_exact_only`, policies whose key patterns have wildcards are ignored.
        """
        if target_key not in self._target_counts:
            return target_key == source_key
        seen_keys = {source_key}
        seen_patterns: dict[bytes, None] = {}
        unvisited_keys = [source_key]
        while unvisited_keys and target_key not in seen_keys:
            key = unvisited_keys.pop()
            matches = (
                self._group_index.find_exact(key)
                if is_exact_only
                else self._group_index.find_matches(key)
            )
            for pattern in matches:
                policies = self._group_policies[pattern.text]
                if pattern.text not in seen_patterns:
                    seen_patterns[pattern.text] = None
                    self._preemption.add_work(2 + len(policies.entries))
                    targets = [
                        target for target in policies.get_targets() if target not in seen_keys
                    ]
                    seen_keys.update(targets)
                    unvisited_keys += targets
                if _ALL_GROUPS in policies.entries:
                    break  # It overrides the remaining patterns for every group.
        return target_key in seen_keys

    def _get_record_key(self, policy: Policy) -> bytes:
        group = [] if policy.group_pattern is None else [policy.group_pattern]
        return self._prefix + sha256(encode_body([policy.pattern, *group])).digest()
