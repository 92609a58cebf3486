"""Continuous backup to an object store, and the replay of it up to a point in time."""
