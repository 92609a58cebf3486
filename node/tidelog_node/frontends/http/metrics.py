"""The `/metrics` endpoint, in Prometheus's text format."""

from collections.abc import Iterable, Iterator
from importlib.metadata import version
from itertools import accumulate
from typing import Final

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from xxhash import xxh3_64_hexdigest

from tidelog_node.acl.user import User
from tidelog_node.archive.archiver import Archiver
from tidelog_node.cluster.status import NodeStatus
from tidelog_node.coordination.view import ClusterView
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import (
    LATENCY_BOUNDS_SECONDS,
    CommandMetrics,
    LatencyHistogram,
)
from tidelog_node.frontends.diagnosis.latency_events import SYNC_EVENT
from tidelog_node.frontends.error_counts import ERROR_COUNTS
from tidelog_node.frontends.http.group_stats import GroupSample, GroupStats, GroupStatsScanner
from tidelog_node.frontends.http.permissions import check_permission, create_key_filter
from tidelog_node.frontends.node import Node
from tidelog_node.streams.recurring import get_recurring_totals
from tidelog_node.transport.listener import get_descriptor_budget
from tidelog_node.transport.tls import TlsContexts

_MAX_LABEL_BYTES: Final = 200
_BUCKET_BOUNDS: Final = [*map(str, LATENCY_BOUNDS_SECONDS), "+Inf"]
_ROLES: Final = ("leader", "follower", "candidate", "learner")


class _StaticCollector(Collector):
    """A collector of metric families that have already been built."""

    def __init__(self, *sources: Iterable[Metric]) -> None:
        self._families = [family for source in sources for family in source]

    def collect(self) -> list[Metric]:
        return self._families


class MetricsEndpoint:
    """Collects the node's metrics for each scrape."""

    def __init__(
        self,
        node: Node,
        access_controller: AccessController,
        command_metrics: CommandMetrics,
        stats_scanner: GroupStatsScanner,
    ) -> None:
        self._node = node
        self._access_controller = access_controller
        self._command_metrics = command_metrics
        self._stats_scanner = stats_scanner
        self._process_collector = ProcessCollector(registry=None)
        self._version = version("tidelog")
        self._sync_histogram = LatencyHistogram()
        node.on_sync = self._record_sync

    def _record_sync(self, duration_seconds: float) -> None:
        self._sync_histogram.record_latency(1, duration_seconds)
        self._command_metrics.latency_events.record_duration(SYNC_EVENT, duration_seconds)

    async def serve_metrics(self, request: web.Request, user: User) -> web.Response:
        check_permission(self._access_controller, user, b"info")
        stats = await self._stats_scanner.get_stats(timeout_seconds=2)
        is_visible = create_key_filter(self._access_controller, user, b"xinfo", b"groups")
        recurring_totals = get_recurring_totals(self._node.state.records)
        status = self._node.get_status()
        families = _StaticCollector(
            self._collect_activity_metrics(),
            self._collect_event_counters(),
            _collect_connection_metrics(self._node.tls.contexts),
            _collect_raft_metrics(status, self._node.check_readiness()),
            _collect_shard_metrics(self._node.shards.get_view()),
            _collect_disk_metrics(status, self._node.get_reusable_bytes()),
            _collect_archive_metrics(self._node.archiver),
            _collect_total_metrics(stats),
            _collect_recurring_metrics(*recurring_totals),
            _collect_group_metrics([group for group in stats.top_groups if is_visible(group.key)]),
            self._process_collector.collect(),
        )
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(families), headers=headers)

    def _collect_activity_metrics(self) -> Iterator[Metric]:
        yield _build_labeled_gauge(
            "build_info", "The version of this node.", [({"version": self._version}, 1)]
        )
        counts = CounterMetricFamily(
            "tidelog_commands", "Commands served by this node.", labels=["command"]
        )
        latencies = HistogramMetricFamily(
            "tidelog_command_duration_seconds",
            "The time from a command's arrival to its reply.",
            labels=["command"],
        )
        for name, histogram in sorted(self._command_metrics.histograms.items()):
            counts.add_metric([name], histogram.count)
            latencies.add_metric([name], _build_buckets(histogram), histogram.total_seconds)
        yield from (counts, latencies)
        syncs = self._sync_histogram
        yield HistogramMetricFamily(
            "tidelog_sync_duration_seconds",
            "Syncs of the log to disk.",
            buckets=_build_buckets(syncs),
            sum_value=syncs.total_seconds,
        )
        yield _build_gauge(
            "differing_replicas",
            "Members whose last digest differs from this node's.",
            len(self._node.admin.list_differing_replicas()),
        )
        yield _build_gauge(
            "blocked_clients", "Readers blocked on this node.", self._node.get_blocked_count()
        )

    def _collect_event_counters(self) -> Iterator[Metric]:
        errors = CounterMetricFamily(
            "tidelog_errors", "Error replies over RESP and gRPC.", labels=["kind"]
        )
        for kind, count in ERROR_COUNTS.get_known_counts().items():
            errors.add_metric([kind], count)
        yield errors
        yield CounterMetricFamily(
            "tidelog_failed_logins",
            "Logins that failed on any port.",
            self._access_controller.authenticator.failed_logins.total_count,
        )
        yield CounterMetricFamily(
            "tidelog_elections",
            "Elections whose winner this node has learned, after its first leader.",
            self._node.election_count,
        )
        deliveries = self._node.events.delivery_counters
        yield CounterMetricFamily(
            "tidelog_dead_letters",
            "Entries moved to a dead-letter stream.",
            deliveries.dead_letter_count,
        )
        yield CounterMetricFamily(
            "tidelog_redeliveries", "Pending entries delivered again.", deliveries.redelivery_count
        )


def _collect_connection_metrics(tls_contexts: TlsContexts | None) -> Iterator[Metric]:
    yield _build_labeled_gauge(
        "connected_clients",
        "Open client connections.",
        [
            ({"port": listener.options.name.lower()}, listener.connection_count)
            for listener in get_descriptor_budget().listeners
            if listener.options.name != "peer"
        ],
    )
    if tls_contexts is not None:
        yield _build_gauge(
            "certificate_expiry_timestamp_seconds",
            "When the certificate that this node presents expires.",
            tls_contexts.certificate_expiry.timestamp(),
        )


def _collect_raft_metrics(status: NodeStatus, is_ready: bool) -> Iterator[Metric]:
    yield _build_gauge("ready", "Whether /readyz returns 200.", is_ready)
    roles = [({"role": role}, role == status.role) for role in _ROLES]
    yield _build_labeled_gauge("raft_role", "1 for this node's role.", roles)
    yield _build_gauge("raft_leader_id", "The leader that this node knows, or 0.", status.leader_id)
    yield _build_gauge("raft_term", "The current Raft term.", status.term)
    yield _build_gauge(
        "raft_commit_index", "The highest index known to be committed.", status.commit_index
    )
    yield _build_gauge(
        "raft_applied_index", "The highest index applied on this node.", status.applied_index
    )
    members = [({"node": str(member.node_id)}, member) for member in status.members]
    yield _build_labeled_gauge(
        "replica_up",
        "Whether a member is reachable from this node.",
        [(labels, member.reachable) for labels, member in members],
    )
    yield _build_labeled_gauge(
        "replica_lag_entries",
        "Committed log entries that a member had not applied, as of its last status.",
        [
            (labels, max(0, status.commit_index - member.applied_index))
            for labels, member in members
        ],
    )


def _collect_shard_metrics(view: ClusterView | None) -> Iterator[Metric]:
    if view is None:
        return
    yield _build_gauge("shard_id", "The shard of this node.", view.shard_id)
    shards = [({"shard": str(shard.shard_id)}, shard) for shard in view.shards]
    yield _build_labeled_gauge(
        "shard_slots",
        "Slots that a shard serves, in this node's slot map.",
        [(labels, shard.slot_count) for labels, shard in shards],
    )
    yield _build_labeled_gauge(
        "shard_slots_to_move",
        "Slots that a shard has yet to move to other shards.",
        [(labels, shard.outgoing_slot_count) for labels, shard in shards],
    )
    yield _build_labeled_gauge(
        "shard_move_stuck",
        "Whether a shard reports a problem with its moves.",
        [(labels, bool(shard.problem)) for labels, shard in shards],
    )
    yield _build_labeled_gauge(
        "shard_up",
        "Whether this node reaches a node of the shard that can serve clients.",
        [(labels, any(node.is_available for node in shard.nodes)) for labels, shard in shards],
    )


def _collect_disk_metrics(status: NodeStatus, reusable_bytes: int) -> Iterator[Metric]:
    parts = [({"part": "state"}, status.state_bytes), ({"part": "log"}, status.log_bytes)]
    yield _build_labeled_gauge("disk_used_bytes", "The size of this node's files.", parts)
    yield _build_gauge("disk_reusable_bytes", "Free space inside the data file.", reusable_bytes)
    yield _build_gauge(
        "disk_free_bytes", "Free disk space for this node's data.", status.free_bytes
    )
    yield _build_gauge(
        "disk_full", "Whether new entries are rejected for lack of disk space.", status.no_space
    )


def _collect_archive_metrics(archiver: Archiver | None) -> Iterator[Metric]:
    if archiver is None:
        return
    status = archiver.get_status()
    yield _build_gauge(
        "archive_restorable_timestamp_seconds",
        "The latest moment to which the archive can be restored, or 0 if it is unknown.",
        status.restorable_unix_ms / 1000,
    )
    yield _build_gauge("archive_lag_seconds", "How far the archive is behind.", status.lag_seconds)
    yield _build_gauge(
        "archive_snapshot_age_seconds",
        "The age of the archive's latest snapshot.",
        status.snapshot_age_seconds,
    )
    yield _build_gauge("archive_gaps", "Gaps in the retained archive.", status.gap_count)
    yield CounterMetricFamily(
        "tidelog_archive_errors", "This node's failed attempts to archive.", status.error_count
    )
    yield CounterMetricFamily(
        "tidelog_archive_uploaded_bytes", "Bytes that this node archived.", status.uploaded_bytes
    )


def _collect_total_metrics(stats: GroupStats) -> Iterator[Metric]:
    if not stats.scanned_at:  # The first scan has not ended, and zeros would be wrong.
        return
    yield _build_gauge("streams", "Streams in all databases.", stats.stream_count)
    yield _build_gauge("entries", "Entries in all streams.", stats.entry_count)
    yield _build_gauge(
        "groups", "Consumer groups, including those without their own series.", stats.group_count
    )
    yield _build_gauge("lag", "The total lag of all groups.", stats.total_lag)
    yield _build_gauge("pending", "The total pending entries of all groups.", stats.pending_count)
    yield _build_gauge(
        "idempotency_keys", "Idempotency keys that are retained.", stats.idempotency_key_count
    )
    yield _build_gauge(
        "duplicates", "Appends that the existing streams have deduplicated.", stats.duplicate_count
    )
    yield _build_gauge("recurring_schedules", "Recurring schedules.", stats.recurring_count)
    yield _build_gauge(
        "survey_timestamp_seconds", "When the last keyspace scan ended.", stats.scanned_at
    )


def _collect_recurring_metrics(appended_count: int, skip_count: int) -> Iterator[Metric]:
    yield CounterMetricFamily(
        "tidelog_recurring_entries", "Entries that recurring schedules appended.", appended_count
    )
    yield CounterMetricFamily(
        "tidelog_recurring_skips", "Times that a schedule skipped late occurrences.", skip_count
    )


def _collect_group_metrics(groups: list[GroupSample]) -> Iterator[Metric]:
    labeled_healths = [(_build_group_labels(group), group.health) for group in groups]
    yield _build_labeled_gauge(
        "group_lag",
        "Entries that the group has not read.",
        [(labels, health.lag) for labels, health in labeled_healths],
    )
    yield _build_labeled_gauge(
        "group_pending",
        "Entries delivered and not acknowledged.",
        [(labels, health.pending_count) for labels, health in labeled_healths],
    )
    yield _build_labeled_gauge(
        "group_released",
        "Pending entries without an owner, such as those that wait for a retry.",
        [(labels, health.released_count) for labels, health in labeled_healths],
    )
    yield _build_labeled_gauge(
        "group_deferred",
        "Entries of an ordered group that wait for their key.",
        [(labels, health.deferred_count) for labels, health in labeled_healths],
    )
    yield _build_labeled_gauge(
        "group_locked_keys",
        "Keys of an ordered group that an entry holds.",
        [(labels, health.locked_key_count) for labels, health in labeled_healths],
    )
    yield _build_labeled_gauge(
        "group_oldest_pending_age_seconds",
        "The time since the least recent delivery that is still pending.",
        [(labels, health.oldest_pending_age_ms / 1000) for labels, health in labeled_healths],
    )


def _build_group_labels(group: GroupSample) -> dict[str, str]:
    labels = {"stream": _format_label(group.key), "group": _format_label(group.health.name)}
    return labels | {"db": str(group.db)} if group.db else labels


def _format_label(name: bytes) -> str:
    """Return `name` as a label value.

    A name that is too long or not UTF-8 gets its hash as a suffix, so that no two series collide.
    """
    text = name[:_MAX_LABEL_BYTES].decode(errors="backslashreplace")
    return text if text.encode() == name else f"{text}~{xxh3_64_hexdigest(name)}"


def _build_buckets(histogram: LatencyHistogram) -> list[tuple[str, float]]:
    return list(zip(_BUCKET_BOUNDS, accumulate(histogram.list_bucket_counts()), strict=True))


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return _build_labeled_gauge(name, description, [({}, value)])


def _build_labeled_gauge(
    name: str, description: str, values: Iterable[tuple[dict[str, str], float]]
) -> Metric:
    family = Metric(f"tidelog_{name}", description, "gauge")
    for labels, value in values:
        family.add_sample(family.name, labels, value)
    return family
