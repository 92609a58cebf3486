"""Scripts on a real cluster: limits, permissions and failover."""

import pytest
from redis.exceptions import ExecAbortError, ResponseError

LIBRARY = "#!lua name=jobs\nredis.register_function('next_id', function() return 7 end)"
# The sum of the two halves of each key is equal, so one growth of the table takes about a second.
COLLIDING_KEYS = "local t = {} for i = 1, 33000 do t[2^52 + i * (2^32 - 1)] = 1 end return 1"


def get_terms(cluster):
    return {node.get_raft_info()["raft_term"] for node in cluster.nodes}


def test_slow_scripts_cause_no_election(recovered_cluster):
    client = recovered_cluster.get_followers()[0].connect_redis()
    terms = get_terms(recovered_cluster)
    with pytest.raises(ResponseError, match="limit on its work"):
        client.eval("pcall(string.find, ('a'):rep(150), ('a*'):rep(20) .. 'b')", 0)
    with pytest.raises(ResponseError, match="MiB of memory"):
        client.eval("local t = {} for i = 1, 1000 do t[i] = ('x'):rep(2^20) .. i end", 0)
    assert recovered_cluster.get_leader().connect_redis().eval_ro(COLLIDING_KEYS, 0) == 1
    assert get_terms(recovered_cluster) == terms


def test_followers_repeat_the_writes_of_a_script_without_running_it(recovered_cluster):
    """A follower that gets the effects too late runs the script, so only some runs are skipped."""
    script = "redis.log(redis.LOG_WARNING, 'counted run') return redis.call('incr', 'counter')"
    client = recovered_cluster.get_leader().connect_redis()
    assert [client.eval(script, 0) for _ in range(100)] == list(range(1, 101))
    for node in recovered_cluster.nodes:
        assert int(node.connect_redis().get("counter")) == 100
        # This line follows the node's earlier lines, which a thread may still be writing.
        node.connect_redis().eval_ro("redis.log(redis.LOG_WARNING, 'end marker')", 0)
        node.wait_for_log("end marker")
    run_counts = [node.read_log().count("counted run") for node in recovered_cluster.nodes]
    assert 100 <= sum(run_counts) < 300


def test_exec_rejects_a_script_that_was_queued_with_wider_permissions(recovered_cluster):
    node = recovered_cluster.nodes[0]
    admin = node.connect_redis()
    admin.execute_command("ACL SETUSER worker on >secret ~* &* +@all")
    client = node.connect_redis(username="worker", password="secret", single_connection_client=True)
    client.execute_command("MULTI")
    client.eval("return redis.call('set', 'forbidden', 1)", 0)
    admin.execute_command("ACL SETUSER worker -set")
    with pytest.raises(ExecAbortError, match="permissions changed"):
        client.execute_command("EXEC")
    assert admin.exists("forbidden") == 0


def test_scripts_and_functions_survive_a_failover_and_a_restart(recovered_cluster):
    leader, follower = recovered_cluster.get_leader(), recovered_cluster.get_followers()[0]
    digest = leader.connect_redis().script_load("return redis.call('incr', 'runs')")
    leader.connect_redis().function_load(LIBRARY)
    leader.kill()
    assert follower.connect_redis().evalsha(digest, 0) == 1
    leader.start(wait=True)
    client = leader.connect_redis()
    assert (client.evalsha(digest, 0), client.fcall("next_id", 0)) == (2, 7)
