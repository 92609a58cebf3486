# Expects one scrape job named tidelog. With shards, give each target the label `shard_id`.
groups:
  - name: tidelog
    rules:
      # These two need no metric from a node, so they fire when every node is down.
      - alert: TidelogDown
        expr: max by (job, shard_id) (up{job="tidelog"}) == 0 or absent(up{job="tidelog"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No node responds. Start the nodes, or check the scrape job and its password.
      - alert: TidelogNodeDown
        expr: up{job="tidelog"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node does not respond. Start or replace it before another one fails.
      - alert: TidelogNoQuorum
        expr: max by (job, shard_id) (tidelog_ready) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: No node can serve clients. Run `tidelog members list`, and start a majority.
      - alert: TidelogNodeNotReady
        expr: tidelog_ready == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A node is cut off from its peers or is catching up. Read its log.
      - alert: TidelogMemberUnreachable
        expr: max by (job, shard_id, node) (tidelog_replica_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No node reaches this member. Start it, or run `tidelog members replace`.
      - alert: TidelogFrequentElections
        expr: max by (job, shard_id) (increase(tidelog_elections_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: The leader keeps changing. Check the nodes' CPU, disk latency and network.
      - alert: TidelogReplicasDiffer
        expr: tidelog_differing_replicas > 0
        labels: {severity: critical}
        annotations:
          summary: Replicas hold different data. Run `tidelog digest`, and replace the one that differs.
      - alert: TidelogDiskFull
        expr: max by (job, shard_id) (tidelog_disk_full) == 1
        labels: {severity: critical}
        annotations:
          summary: New entries are rejected. Trim or delete streams, or enlarge the disks.
      - alert: TidelogDiskLow
        expr: tidelog_disk_free_bytes < 2e9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node has under 2 GB free. Set a retention policy, or enlarge its disk.
      - alert: TidelogArchiveBehind
        expr: min by (job, shard_id) (tidelog_archive_lag_seconds) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Recent writes are not backed up. The leader's log gives the store's error.
      - alert: TidelogArchiveGap
        expr: delta(tidelog_archive_gaps[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A period cannot be restored. `tidelog check URL` shows which.
      - alert: TidelogCertificateExpiring
        expr: tidelog_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate expires within 14 days. Replace its files, and send SIGHUP.
      - alert: TidelogFailedLogins
        expr: sum by (job) (increase(tidelog_failed_logins_total[10m])) > 100
        labels: {severity: warning}
        annotations:
          summary: Many logins fail. `ACL LOG` and the nodes' logs name the clients.
      - alert: TidelogMoveStuck
        expr: max by (job, shard) (tidelog_shard_move_stuck) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A shard cannot move its slots. `tidelog shards list` gives the reason.
      - alert: TidelogConsumerStuck
        expr: max by (job, db, stream, group) (tidelog_group_oldest_pending_age_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: An entry has been pending for 15 minutes. Check its consumer, or set REDELIVER.
      - alert: TidelogLagGrowing
        expr: max by (job, db, stream, group) (deriv(tidelog_group_lag[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A group is falling behind its stream. Add workers.
      - alert: TidelogDeadLetters
        expr: max by (job, shard_id) (increase(tidelog_dead_letters_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: Entries were dead-lettered. Read their reasons in the dashboard, then redrive them.
