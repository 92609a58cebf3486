"""Probes whether a cluster is out of disk space."""

import redis


def is_out_of_space(client):
    """Return True if an XADD through `client` fails with NOSPACE."""
    try:
        client.xadd("probe", {"n": 1})
    except redis.ResponseError as error:
        assert str(error).startswith("NOSPACE")
        return True
    return False
