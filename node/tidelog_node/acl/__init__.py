"""Users and their rules, as they are replicated."""
