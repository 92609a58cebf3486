"""Copies keys from a live Redis into Tidelog, and verifies the copies."""
