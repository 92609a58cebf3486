"""What connects the shards of a cluster: links, the shard map's distribution and slot moves."""
