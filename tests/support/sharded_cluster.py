"""A cluster of several shards of real processes."""

from contextlib import ExitStack
from pathlib import Path

import tidelog
from tests.frontends.http.http_client import fetch_json
from tests.support.cluster import Cluster, wait_until
from tidelog.v1.admin_pb2 import PlanSlotsRequest, PlanSlotsResponse


class ShardedCluster:
    """A context manager that starts `shard_count` shards, and waits until they share the slots.

    `shards` has a `Cluster` of `size` nodes for each shard ID. `prepare_node` is called with each
    node before its first start.
    """

    def __init__(self, path, shard_count, size=3, options=(), env=None, prepare_node=None):
        self.path = Path(path)
        self.shards = {}
        self._shard_count = shard_count
        self._size = size
        self._options = list(options)
        self._env = env
        self._password = (env or {}).get("TIDELOG_PASSWORD")
        self._prepare_node = prepare_node
        self._stack = ExitStack()

    def __enter__(self):
        with ExitStack() as stack:
            stack.push(self)
            shard_ids = range(1, self._shard_count + 1)
            for shard_id in shard_ids:
                self.start_shard(shard_id, wait=False)
            for shard in self.shards.values():
                shard.wait_ready()
            self.plan("add", *shard_ids)
            self.wait_until_balanced()
            stack.pop_all()
        return self

    def __exit__(self, *exception):
        return self._stack.__exit__(*exception)

    def start_shard(self, shard_id, wait=True, size=None):
        """Start the nodes of a new shard, which registers itself as a standby."""
        options = [*self._options, "--shard", shard_id]
        if shard_id > 1:
            options += ["--join", ",".join(node.peer_address for node in self.shards[1].nodes)]
        path = self.path / f"shard{shard_id}"
        shard = Cluster(path, size or self._size, options, self._env, start=False)
        self.shards[shard_id] = self._stack.enter_context(shard)
        for node in shard.nodes:
            if self._prepare_node is not None:
                self._prepare_node(node)
            node.start()
        if wait:
            shard.wait_ready()
        return shard

    def plan(self, action, *shard_ids):
        """Store the plan "add", "remove" or "rebalance", and do not wait for its moves."""
        request = PlanSlotsRequest(action=f"ACTION_{action.upper()}", shard_ids=shard_ids)

        def try_plan():
            try:
                client.call("Admin/PlanSlots", request, PlanSlotsResponse, timeout=30)
            except (tidelog.NotFoundError, tidelog.UncertainError):
                return False  # A shard has not registered yet, or a leader has changed.
            return True

        addresses = [node.grpc_address for node in self.shards[1].get_live_nodes()]
        with tidelog.connect(addresses, password=self._password) as client:
            wait_until(try_plan, timeout=60, interval=0.05)

    def wait_until_balanced(self, timeout=120):
        """Wait until the plan is carried out, in the map of every live node of a listed shard."""

        def is_balanced():
            slot_maps = [self._read_slot_counts(node) for node in self.shards[1].get_live_nodes()]
            for shard_id in (slot_maps[0] or {}).keys() - {1}:
                slot_maps += map(self._read_slot_counts, self.shards[shard_id].get_live_nodes())
            return all(slot_map and slot_map == slot_maps[0] for slot_map in slot_maps)

        wait_until(is_balanced, timeout, interval=0.1)

    def _read_slot_counts(self, node):
        """Return the slot count of each shard in the map of `node`, or None while slots move."""
        if not node.is_ready():
            return None
        credentials = self._password and ("default", self._password)
        sharding = fetch_json(node, "overview", credentials)["sharding"]
        shards = sharding["shards"] if sharding else []
        if any(shard["outgoingSlots"] or shard["state"] == "draining" for shard in shards):
            return None
        return {shard["id"]: shard["slots"] for shard in shards}
