"""The ports that clients use. They translate and authorize requests."""
