"""One Raft group on one node: the replica, proposals, read barriers and snapshots."""
