"""The replicated part of publish/subscribe."""
