"""The node as a process, and the tools that work on a stopped node."""
