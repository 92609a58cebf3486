"""Authentication and authorization for all front ends."""
