"""Commands with so many arguments that dispatch parses them in time slices."""


def test_dispatch_large_request_preserves_reply_order(shared_node):
    keys = [f"large-request:{index}" for index in range(20_000)]
    client = shared_node.connect_redis()
    for is_transaction in (False, True):
        pipeline = client.pipeline(transaction=is_transaction)
        pipeline.set(keys[0], 1).exists(*keys).delete(*keys).get(keys[0])
        pipeline.execute_command("SET", keys[0], 1, *["NX"] * len(keys), "XX")
        *replies, error = pipeline.execute(raise_on_error=False)
        assert replies == [True, 1, 1, None]
        assert "syntax error" in str(error)
