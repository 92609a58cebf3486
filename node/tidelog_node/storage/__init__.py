"""The ordered key-value store that holds the replicated state. See docs/storage.md.

Commands read and write an in-memory `Overlay` (`overlay.py`). A `Checkpoint` writes the overlay to
the `Store`, which is an LMDB database. Every read from LMDB is verified.
"""
