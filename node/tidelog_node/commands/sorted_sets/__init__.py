"""The sorted set commands."""
