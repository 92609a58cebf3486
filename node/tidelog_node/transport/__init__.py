"""Sockets between nodes: listening, dialing, TLS, the handshake and framing."""
