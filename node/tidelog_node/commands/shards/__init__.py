"""The internal commands with which shards keep their map and move slots."""
