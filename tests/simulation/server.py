"""One simulated machine: a disk, a clock, and the production replica that runs on them.

The log and the identity are on a fake disk. The state is in a real LMDB file in a temporary
directory, whose transactions are assumed to be atomic and durable.
"""

import errno
import shutil
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.simulation.simulator import FakeHost
from tests.support.fake_disk import FakeDisk, SimulatedCrash
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.errors import StartError
from tidelog_node.raft.config import RaftConfig
from tidelog_node.replication.replica import Replica
from tidelog_node.settings import Address, Settings
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.versions import MAX_CLUSTER_VERSION

DISK_RESERVE_BYTES = 32_000
# LMDB's durability is not under test, and its syncs are free on a tmpfs.
_TMPFS_DIRECTORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@contextmanager
def create_directory():
    with tempfile.TemporaryDirectory(dir=_TMPFS_DIRECTORY) as directory:
        yield Path(directory)


def get_address(node_id, name_prefix=""):
    return Address(f"node{name_prefix}{node_id}", 9379)


class SimulatedServer:
    def __init__(self, network, directory, node_id, peer_ids, observe, name_prefix=""):
        self.network = network
        self.simulator = network.simulator
        self.node_id = node_id
        # Unique in the network, unlike `node_id`.
        self.name = f"{name_prefix}{node_id}"
        self.disk = FakeDisk()
        self.host = None
        self.skew_ms = 0
        self.max_cluster_version = MAX_CLUSTER_VERSION
        # The mean duration of a sync. 0 means that it completes within the pass that starts it.
        self.sync_ms = self.normal_sync_ms = self.simulator.random.choice((0, 1, 10, 30))
        self.path = directory / self.name
        self.path.mkdir()
        self.peer_ids = peer_ids
        self._observe = observe
        self._name_prefix = name_prefix
        self._directory = None
        network.servers_by_address[str(get_address(node_id, name_prefix))] = self

    @property
    def replica(self):
        return self.host.replica if self.host else None

    def get_cluster_version(self):
        return self._directory.identity.cluster_version

    def start(self):
        """Start with random settings, none of which may be visible to a client."""
        if self.host:
            return
        choose = self.simulator.random.choice
        settings = Settings(
            data_directory=self.path,
            node_id=self.node_id,
            peers={node_id: get_address(node_id, self._name_prefix) for node_id in self.peer_ids},
            segment_bytes=choose((128, 1024, 65536)),
            cache_bytes=choose((0, 20_000, 1_000_000, 1_000_000)),
            checkpoint_bytes=choose((1000, 4000, 50_000)),
            log_keep_bytes=choose(self.simulator.log_keep_sizes),
            disk_reserve_bytes=DISK_RESERVE_BYTES,
            max_cluster_version=self.max_cluster_version,
            time_slice_us=choose(self.simulator.time_slices_us),
            **self.get_extra_settings(),
        )
        raft_config = RaftConfig(*(choose((1, 1000, 100_000)) for _ in range(4)))
        self.trace("starts")
        self.host = host = FakeHost(self)

        def boot():
            self._directory = DataDirectory.open(settings, host)
            create_machine = partial(
                CommandStateMachine,
                segment_bytes=settings.segment_bytes,
                cache_bytes=settings.cache_bytes,
            )
            host.replica = Replica(settings, host, self._directory, create_machine, raft_config)
            self.start_services(settings)

        self.run_guarded(boot)

    def get_extra_settings(self):
        return {}

    def start_services(self, settings):
        self.replica.start()

    def run_guarded(self, callback):
        """Run `callback`, which is replica code. Only an injected fault may stop the node."""
        try:
            callback()
        except SimulatedCrash:
            self.crash(power_cut=self.simulator.random.random() < 0.7)
        except StartError as error:
            # A removed node does not keep the cluster from moving on to a later version.
            if "--max-cluster-version" not in str(error):
                raise
            self.crash()
            self.max_cluster_version = MAX_CLUSTER_VERSION
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EIO):
                raise
            self.trace(f"stops: {error.strerror}")
            self.crash(power_cut=self.simulator.random.random() < 0.5)
        else:
            if self.host:
                self._observe(self.host)

    def crash(self, power_cut=False):
        """Stop the process. With `power_cut`, unsynced writes are lost and no link is closed."""
        if not self.host:
            return
        self.trace("loses power" if power_cut else "is killed")
        host = self.host
        if host.replica:
            self._observe(host)
        self.release_files()
        self.host, host.is_alive, host.backlog = None, False, None
        self.disk.operations_until_crash = None
        if power_cut:
            self.disk.lose_power(self.simulator.random)
        else:
            for link in list(host.links):
                link.close()

    def wipe(self):
        self.crash()
        self.trace("is wiped")
        self.disk = FakeDisk()
        shutil.rmtree(self.path)
        self.path.mkdir()

    def trace(self, text):
        self.simulator.trace(f"node {self.name} {text}")

    def release_files(self):
        """Close the process's files, as the operating system would after a crash."""
        if replica := self.replica:
            replica.pipeline.executor.close()
            for upload in replica.snapshot_sender.uploads.values():
                upload.reader.close()
            if replica.snapshot_receiver.download:
                replica.snapshot_receiver.download.writer.abort()
        if self._directory:
            self._directory.store.close()
            self._directory = None
