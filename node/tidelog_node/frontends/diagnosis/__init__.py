"""The records behind SLOWLOG, LATENCY and MONITOR, which RESP and gRPC share."""
