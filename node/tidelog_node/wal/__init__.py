"""The write-ahead log: Raft's entries, term and vote on disk. Start at `log.py`."""
