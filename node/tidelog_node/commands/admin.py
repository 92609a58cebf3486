"""The gRPC admin calls. They are not commands, but ACL rules name them like commands."""

from typing import Final

from tidelog_node.commands.declaration import declare_local
from tidelog_node.commands.flags import ADMIN, READS_ALL_KEYS

ADMIN_CALLS: Final = {
    "members": declare_local("MEMBERS", "Add, remove or replace a node.", flags=ADMIN),
    "failover": declare_local("FAILOVER", "Transfer leadership.", flags=ADMIN),
    "shards": declare_local("SHARDS", "Add, remove or rebalance shards.", flags=ADMIN),
    "digest": declare_local("REPLICA-DIGEST", "Compare the replicas.", flags=ADMIN),
    "backup": declare_local("BACKUP", "Copy all data.", flags=ADMIN | READS_ALL_KEYS),
}
