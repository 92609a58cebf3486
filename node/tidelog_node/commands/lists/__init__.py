"""The list commands."""
