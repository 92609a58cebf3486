"""The faults. Each takes the target node first, and lasts until `heal` is called."""

from tests.support.load import assert_success


def kill_one(network, target, *others):
    target.kill()


def kill_majority(network, target, *others):
    for node in (target, *others[: (len(others) + 1) // 2]):
        node.kill()


def kill_all(network, target, *others):
    target.cluster.kill()


def pause_one(network, target, *others):
    target.pause()


def isolate_one(network, target, *others):
    for other in others:
        network.cut_link(target, other)
        network.cut_link(other, target)


def drop_inbound_of_one(network, target, *others):
    for other in others:
        network.cut_link(other, target)


def cut_one_link(network, target, *others):
    isolate_one(network, target, others[0])


def isolate_one_and_kill_another(network, target, *others):
    isolate_one(network, target, *others)
    others[0].kill()


def stop_one_gracefully(network, target, *others):
    assert target.stop() == 0


def wipe_and_replace_one(network, target, *others):
    cluster = target.cluster
    cluster.wait_ready()  # Losing a disk is safe only while the other nodes are healthy.
    target.kill()
    target.wipe()
    target.start()
    assert_success(cluster.run_cli("members", "replace", target.id))
    cluster.wait_ready()


FAULTS = [
    kill_one,
    pause_one,
    isolate_one,
    kill_all,
    cut_one_link,
    drop_inbound_of_one,
    kill_majority,
    isolate_one_and_kill_another,
    stop_one_gracefully,
    wipe_and_replace_one,
]


def heal(network, nodes):
    network.heal()
    for node in nodes:
        if node.is_paused:
            node.resume()
        elif node.process is None:
            node.start()
        assert node.is_running, f"{node} exited unexpectedly"
