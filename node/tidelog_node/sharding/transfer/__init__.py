"""Copies the records of hash slots to another shard. See "Slot transfers" in docs/storage.md."""
