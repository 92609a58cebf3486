"""Applies log entries and runs queries: transactions, sessions, the log codec and digests."""
