"""The commands on streams, consumer groups, policies and schedules."""
