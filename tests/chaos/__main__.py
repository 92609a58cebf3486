"""Runs real nodes under load with kill -9, SIGSTOP and partitions, then checks the history.

    sudo .venv/bin/python -m tests.chaos --seconds 600 --seed 1

The seed determines the faults and the load, but not the timing, so a run is not reproducible.
"""

import itertools
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter

import click

from tests.chaos import faults
from tests.chaos.clients import GROUP, STREAM, ClientWorkload, read_final_state
from tests.chaos.history import find_violations
from tests.chaos.network import NamespaceNetwork, enable_loopback, get_unavailable_reason
from tests.support.cluster import Cluster, wait_until

SECRETS = {"TIDELOG_PASSWORD": "chaos-password", "TIDELOG_PEER_SECRET": "chaos-peer-secret"}
# Small limits, so that faults coincide with checkpoints, compactions and snapshots.
SMALL_LIMITS = ["--segment-bytes=4KiB", "--checkpoint-bytes=64KiB", "--log-keep-bytes=128KiB"]
RECOVERY_TIMEOUT_SECONDS = 60


@click.command(help=__doc__)
@click.option("--seconds", default=600.0, show_default=True, help="How long to inject faults.")
@click.option("--seed", default=1, show_default=True)
@click.option("--nodes", "node_count", type=click.IntRange(3, 7), default=3, show_default=True)
@click.option("--in-namespace", "is_in_namespace", is_flag=True, hidden=True)
def main(seconds, seed, node_count, is_in_namespace):
    if not is_in_namespace:
        if reason := get_unavailable_reason():
            raise click.ClickException(reason)
        command = [sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--in-namespace"]
        sys.exit(subprocess.run(["unshare", "--net", *command]).returncode)

    enable_loopback()
    directory = tempfile.mkdtemp(prefix="tidelog-chaos-")
    click.echo(f"Seed {seed}. Data and logs are in {directory}, and stay there after a failure.")
    cluster = Cluster(directory, node_count, SMALL_LIMITS, SECRETS, start=False)
    with NamespaceNetwork(cluster.nodes) as network, cluster:
        cluster.start()
        cluster.nodes[0].connect_redis().xgroup_create(STREAM, GROUP, "0", mkstream=True)
        with ClientWorkload(cluster.nodes, seed, seconds + 2 * RECOVERY_TIMEOUT_SECONDS) as clients:
            fault_counts = inject_faults(cluster, network, clients, random.Random(seed), seconds)
        violations = check_cluster(cluster, clients)

    history = clients.history
    click.echo(
        f"Faults: {dict(fault_counts)}\nClient errors: {dict(clients.errors)}\n"
        f"Checked {sum(append.id is not None for append in history.appends)} acknowledged entries, "
        f"{len(history.reads)} reads and {len(history.deliveries)} deliveries."
    )
    for invariant, examples in violations.items():
        click.echo(f"FAILED: {invariant} ({len(examples)}): {examples[:3]}")
    if violations:
        sys.exit(1)
    click.echo("None lost, none duplicated, no stale read, none delivered twice.")
    shutil.rmtree(directory)


def inject_faults(cluster, network, clients, rng, seconds):
    """Inject faults for `seconds`. After most of them, wait until every node accepts writes."""

    def wait_for_progress():
        wait_started_at = time.monotonic()
        wait_until(
            lambda: min(clients.last_ack_times.values()) > wait_started_at, RECOVERY_TIMEOUT_SECONDS
        )
        return time.monotonic() - wait_started_at

    fault_counts, started_at = Counter(), time.monotonic()
    wait_for_progress()
    for fault_index in itertools.count():
        # Each fault runs once first, so even a short run has kills, pauses and partitions.
        is_first_round = fault_index < len(faults.FAULTS)
        if fault_index >= 3 and time.monotonic() > started_at + seconds:
            break
        fault = faults.FAULTS[fault_index] if is_first_round else rng.choice(faults.FAULTS)
        nodes = rng.sample(cluster.nodes, len(cluster.nodes))
        if targets_leader := is_first_round or rng.random() < 0.6:
            leader = cluster.get_leader(RECOVERY_TIMEOUT_SECONDS)
            nodes.sort(key=lambda node: node is not leader)
        duration_seconds = rng.uniform(1.5, 2.5) if is_first_round else rng.uniform(0.1, 6)
        report = (
            f"{time.monotonic() - started_at:6.1f} s  {fault.__name__} for {duration_seconds:.1f} s"
        )
        click.echo(f"{report}, node {nodes[0].id}{' (the leader)' * targets_leader}", nl=False)
        fault(network, *nodes)
        fault_counts[fault.__name__] += 1
        time.sleep(duration_seconds)
        faults.heal(network, cluster.nodes)
        if is_first_round or rng.random() < 0.7:
            click.echo(f"; all nodes accepted writes {wait_for_progress():.1f} s later")
        else:  # The next fault starts during recovery.
            click.echo()
        time.sleep(rng.uniform(0, 1))
    wait_for_progress()
    return fault_counts


def check_cluster(cluster, clients):
    cluster.wait_ready()
    # A consumer that timed out may still have a read in flight, so wait for a stable state.
    states = []

    def is_stable():
        states[:] = [read_final_state(node) for node in [*cluster.nodes, cluster.nodes[0]]]
        return states[0] == states[-1]

    wait_until(is_stable)
    violations = find_violations(clients.history, states[0])
    if divergent_nodes := [
        node for node, state in zip(cluster.nodes, states, strict=False) if state != states[0]
    ]:
        violations["nodes show different streams"] = divergent_nodes
    if (digest := cluster.run_cli("digest")).returncode:
        violations["digests differ or are missing"] = [digest.stdout + digest.stderr]
    if clients.unexpected_errors:
        violations["clients got unexpected errors"] = clients.unexpected_errors
    return violations


if __name__ == "__main__":
    main()
