"""Keys, expiry, timers and the registry of value types. It imports no data type."""
