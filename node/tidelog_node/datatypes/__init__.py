"""The value types other than streams."""
