"""The flags that a command's declaration combines with `|`, and the kinds of key access.

They are plain integers because dispatch tests them for every command, and an enum member costs a
dictionary lookup in compiled code.
"""

from typing import Final

from tidelog_node.acl import accounts

# What the command does. These also determine its ACL categories.

# Reads keys (@read).
READ: Final = 1 << 0
# Modifies keys (@write). Implies LOGGED.
WRITE: Final = 1 << 1
# Is appended to the log and executed by every replica. Other commands run on one node.
LOGGED: Final = 1 << 2
# Is rejected while a node's disk is nearly full.
DENY_OOM: Final = 1 << 3
# Takes constant or logarithmic time (@fast). Every other command is @slow.
FAST: Final = 1 << 4
# May wait for data (@blocking).
BLOCKING: Final = 1 << 5
# Administers the cluster (@admin and @dangerous).
ADMIN: Final = 1 << 6
# @dangerous, without @admin.
DANGEROUS: Final = 1 << 7
# Is built by a node for the log. Clients cannot send it.
INTERNAL: Final = 1 << 8

# How a connection dispatches it.

# Is allowed before authentication, and to every user.
NO_AUTH: Final = 1 << 9
# Is executed immediately between MULTI and EXEC.
NO_QUEUE: Final = 1 << 10
# Is allowed on a RESP2 connection that has subscriptions.
SUBSCRIBER_MODE: Final = 1 << 11
# Needs the proposer's checks and password hashing in `frontends.auth.user_changes`.
CHANGES_USERS: Final = 1 << 12
# Can return much data that is not loaded lazily, so a pipeline runs few of them at a time.
LARGE_REPLY: Final = 1 << 13
# Its parser may take milliseconds, and its result may depend on the node, so `args` is replaced.
SLOW_PARSER: Final = 1 << 24
# Changes users, policies or functions. With shards it runs on shard 1, and the others copy them.
GLOBAL: Final = 1 << 25

# What ACL checks examine in addition to its keys.

# Can reveal any key, so it needs read access to all of them.
READS_ALL_KEYS: Final = 1 << 14
# Its first argument is a key pattern. It needs its key access to every key that may match.
TAKES_KEY_PATTERN: Final = 1 << 15
# Its first argument is a channel.
TAKES_CHANNEL: Final = 1 << 16
# All its arguments are channels.
TAKES_CHANNELS: Final = 1 << 17
# All its arguments are channel patterns.
TAKES_CHANNEL_PATTERNS: Final = 1 << 18

# Key access: the permission that a user needs on each key of the command.

NO_KEY_ACCESS: Final = 0
READ_ACCESS: Final = accounts.READ
# For a write whose reply reveals nothing that the key holds.
WRITE_ACCESS: Final = accounts.WRITE
READ_WRITE_ACCESS: Final = READ_ACCESS | WRITE_ACCESS
