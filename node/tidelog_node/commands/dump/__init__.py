"""COPY, DUMP and RESTORE, which share one logical form of every value."""
