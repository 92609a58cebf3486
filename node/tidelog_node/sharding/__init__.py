"""The replicated state of a shard: its slots, the shard map, and the slot moves in progress."""
