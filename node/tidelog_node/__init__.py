"""A Tidelog node. See docs/architecture.md for an overview."""
