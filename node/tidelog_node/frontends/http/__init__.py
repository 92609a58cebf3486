"""The HTTP front end: health, metrics and the dashboard."""
