"""The declarations of commands, one module for each of Redis's command groups."""
