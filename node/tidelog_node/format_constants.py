"""The constants that determine replicated results. They are part of the log's format.

Replicas that disagree on one diverge, so a value can change only with a new cluster version.
"""

from typing import Final

from tidelog_node.limits import MIB

# --- Keys and strings ---

# From cluster version 2 on, a longer string has its own record, separate from its key's.
MAX_INLINE_STRING_BYTES: Final = 1024
# The limit on the long inline strings of cluster version 1 that one log entry makes external.
MAX_CONVERTED_STRING_BYTES: Final = 256 * MIB
MAX_STRING_BYTES: Final = 512 * MIB
STRING_CHUNK_BYTES: Final = 1024
# The limit on what the commands of one log entry write beyond their arguments, as COPY does.
MAX_LOG_ENTRY_DERIVED_BYTES: Final = 256 * MIB
MAX_REPLY_STRING_BYTES: Final = 256 * MIB
V1_CREATION_BUCKET_COUNT: Final = 65536
CREATION_CHUNK_HASH_COUNT: Final = 128
CREATION_RING_CHUNK_COUNT: Final = 32768
# The origin in the import marker of a value other than a stream.
MAX_IMPORT_ORIGIN_BYTES: Final = 512

# --- Hashes and sets ---

# A hash or set with more elements, or more bytes of them, has a record for each element.
MAX_INLINE_MAP_COUNT: Final = 512
MAX_INLINE_MAP_BYTES: Final = 8192
# It becomes inline again once it is this many times smaller than those limits.
INLINE_MAP_SHRINK_FACTOR: Final = 4
# The latest Unix time at which a field may expire, as in Redis.
MAX_FIELD_EXPIRY_MS: Final = 2**46 - 1
CANCELLED_FIELD_TIMERS_PER_STEP: Final = 64

# --- Lists and sorted sets ---

# A tree node splits beyond this many items or children, and a leaf also beyond this many bytes.
MAX_TREE_NODE_WIDTH: Final = 128
MAX_TREE_LEAF_BYTES: Final = 4000
# The limit for a sorted set's leaves other than the root. They are accessed at random, and at this
# size they are neither compressed nor moved to LMDB's overflow pages.
MAX_SORTED_LEAF_BYTES: Final = 1500
# A longer element has its own record.
MAX_INLINE_LIST_ELEMENT_BYTES: Final = 512
# A sorted set with more members has a record for each of them, besides its tree.
MAX_INLINE_SORTED_SET_COUNT: Final = 128
# Removing a longer range detaches its subtrees, for a timer to free. It is at least the previous
# limit, because only a sorted set with a record for each member can have detached subtrees.
MAX_EAGER_REMOVAL_COUNT: Final = 256
# An LREM that could rewrite more than this counts towards MAX_LOG_ENTRY_DERIVED_BYTES.
MAX_UNCHARGED_LREM_BYTES: Final = MIB

# --- Timers and the clock ---

# The work that one log entry may spend on timers. A unit is roughly 20 microseconds.
TIMER_BUDGET_UNITS: Final = 512
TIMER_BATCH_SIZE: Final = 32
TIMER_BYTES_PER_UNIT: Final = 8192
UNPARKED_TIMERS_PER_STEP: Final = 512
# One step of a slot purge. A unit is a record that it reads, or 2 KiB of one.
PURGE_STEP_UNITS: Final = 4096
PURGED_RECORD_UNITS: Final = 8
# The retry interval of a scheduled entry or dead letter whose append failed.
APPEND_RETRY_MS: Final = 1000
# A timer this far overdue at the start of a term indicates a long outage or a wrong clock.
MAX_TIMER_OVERDUE_MS: Final = 30_000
# How long deletion is then suspended. It exceeds a short clock step plus its confirmation time.
DELETION_DELAY_MS: Final = 90_000
CORRECTED_DEADLINES_PER_STEP: Final = 128
# The number of forward clock corrections that are stored separately. Older ones are merged.
MAX_LAG_WINDOWS: Final = 64

# --- Trimming ---

# `~` removes whole blocks of this many appended entries.
APPROXIMATE_TRIM_STEP: Final = 100
# The default LIMIT of `~`.
APPROXIMATE_TRIM_LIMIT: Final = 10_000
TRIM_TIMER_GRID_MS: Final = 50
# The limit for one timer on the gaps between pending ranges that it trims, times the group count.
ACKED_TRIM_STEP_COUNT: Final = 512
MAX_FREED_SPANS: Final = 1024

# --- Consumer groups ---

# Consumers share the bits of an owner mask once a group has had more than this many.
OWNER_MASK_BITS: Final = 4096
MAX_REDELIVERED_COUNT: Final = 10_000
# All larger delivery counts, except FATAL, have the same redelivery timeout.
MAX_DISTINCT_DELIVERY_COUNT: Final = 1000
MAX_LIVENESS_RANGE_LENGTH: Final = 65_536
MAX_COMMAND_COPIED_BYTES: Final = 12 * MIB
MAX_COMMAND_DEAD_LETTERS: Final = 500
# XAUTOCLAIM examines at most this many entries for each one that it may return.
AUTOCLAIM_ATTEMPTS_PER_ENTRY: Final = 10
MAX_ARGUMENT_REPEATS: Final = 16
# After a frequent poll that finds nothing is logged, such polls are not logged for this long.
UNLOGGED_POLL_MS: Final = 1000
# That interval is at most CONSUMERTTL divided by this.
UNLOGGED_POLL_TTL_DIVISOR: Final = 10

MAX_NACK_REASON_BYTES: Final = 4096
# A delivery token holds its group's object ID modulo this, and the rest is a sequence number.
TOKEN_GROUP_TAG_COUNT: Final = 32_768

# --- Ordered groups ---

# A key of this length or more is stored as its prefix and its SHA-256 hash, in this many bytes.
MAX_LITERAL_ORDER_KEY_BYTES: Final = 128
DEFERRED_IDS_PER_CHUNK: Final = 32
# The limit on locking keys in one log entry, in units.
MAX_LOG_ENTRY_ORDERING_UNITS: Final = 2_000_000
ORDERING_BYTES_PER_UNIT: Final = 1024
ORDERING_LOCK_UNITS: Final = 24
# Discarding a deferred entry that was deleted. Such entries may use half of a log entry's units.
ORDERING_DISCARD_UNITS: Final = 256
# The limit on deferring entries in one log entry. A unit is a small entry, or 0.4 microseconds.
MAX_LOG_ENTRY_DEFERRAL_UNITS: Final = 100_000
DEFERRAL_BYTES_PER_UNIT: Final = 512
# Added for an entry whose ID does not directly follow that of the last deferred one.
DEFERRAL_RANGE_UNITS: Final = 3
# Added for an entry that needs a lookup in the store or in the pending list.
DEFERRAL_LOOKUP_UNITS: Final = 24
# With more locked keys than this, a lookup of one is charged as a lookup in the store.
MAX_CACHED_LOCK_COUNT: Final = 16 * 1024
# Every read may use this many units, so that one group's backlog does not stop the other groups.
MIN_READ_DEFERRAL_UNITS: Final = 1000
# The limit for a read that has found an entry.
LOOKAHEAD_DEFERRAL_UNITS: Final = 20_000
# The limit for one timer, and how many of these units make one of TIMER_BUDGET_UNITS.
TIMER_DEFERRAL_UNITS: Final = 5000
DEFERRAL_UNITS_PER_TIMER_UNIT: Final = 40

# --- Consumer groups at cluster version 1 ---

V1_AUTOCLAIM_MAX_ENTRIES: Final = 100_000
V1_AUTOCLAIM_MAX_RANGES: Final = 25_000
# A chunk checks its budget after each batch of this many new or deleted entries.
V1_READ_BATCH_SIZE: Final = 2000
V1_FIRST_CHUNK_BUDGET: Final = 40_000
V1_CONTINUATION_BUDGET: Final = 10_000
V1_NEW_RANGE_COST: Final = 5
V1_PENDING_RANGE_COST: Final = 4
V1_FULL_BATCH_COST: Final = 100

# --- Policies ---

MAX_POLICIES: Final = 10_000
# Limits on the commands of one log entry. Timers or later commands do the remaining work.
MAX_LOG_ENTRY_COPIED_BYTES: Final = 16 * MIB
MAX_LOG_ENTRY_RECONCILED_COUNT: Final = 2048
RECONCILED_KEYS_PER_STEP: Final = 128
# Groups and consumers count as one each.
RECONCILED_GROUP_UNITS_PER_STEP: Final = 512
RECONCILED_NAME_BYTES_PER_STEP: Final = 64 * 1024
DEAD_LETTERS_PER_TIMER: Final = 64
# Added to a dead letter's size in the log entry's budget, so that the budget also bounds time.
DEAD_LETTER_OVERHEAD_BYTES: Final = 2048
# XNACK never defers a dead letter, so one that would exceed this in its log entry is rejected.
MAX_LOG_ENTRY_NACK_BYTES: Final = 128 * MIB
MAX_REDRIVE_COUNT: Final = 10_000

# --- Idempotency keys and recurring schedules ---

DEFAULT_KEY_TTL_MS: Final = 86_400_000
# Redis's limits. From cluster version 2 on, a greater IDMP-MAXSIZE means no limit on the count.
REDIS_MAX_IDMP_DURATION_S: Final = 86_400
REDIS_MAX_IDMP_SIZE: Final = 10_000
KEY_EXPIRY_GRID_MS: Final = 1000
EXPIRED_KEYS_PER_TIMER: Final = 256
EXPIRED_KEYS_PER_UNIT: Final = 4
MIN_RECURRING_INTERVAL_MS: Final = 100
DEFAULT_CATCH_UP_MS: Final = 86_400_000
# After a clock correction, a schedule whose last occurrence is further ahead than this restarts.
MAX_RECURRING_PAUSE_MS: Final = 86_400_000
RECURRING_TIMER_UNITS: Final = 3
MAX_RECURRING_NAME_BYTES: Final = 256
MAX_RECURRING_BODY_BYTES: Final = 256 * 1024

# --- Waiters ---

# A node that does not confirm a waiter within this time loses its waiters' positions.
CONFIRMATION_TIMEOUT_MS: Final = 1000
CONFIRMATION_TTL_MS: Final = 250
# The maximum number of waiters of one queue whose confirmations are requested together.
MAX_CONFIRMATION_BATCH_SIZE: Final = 256

# --- Client sessions and their cached replies ---

SESSION_IDLE_MS: Final = 10 * 60 * 1000
MAX_CACHED_BATCHES: Final = 1024
# The maximum size of the stream entries in one batch's cached replies.
MAX_CACHED_ENTRY_BYTES: Final = MIB
# From cluster version 2 on: the maximum size of their IDs and other strings, including overhead.
MAX_CACHED_STRING_BYTES: Final = 64 * MIB
CACHED_STRING_OVERHEAD_BYTES: Final = 16
# Finding that a reply is too large loads its entries. From cluster version 2 on, a batch does so
# this many times, and then caches no more entries.
MAX_OVERSIZED_REPLIES: Final = 4

# --- Scripts ---

# The work of one script. A unit is roughly one Lua instruction, or 5 nanoseconds.
MAX_SCRIPT_WORK_UNITS: Final = 500_000_000
MAX_SCRIPT_MEMORY_BYTES: Final = 128 * MIB
# The longest string that a script can build.
MAX_SCRIPT_STRING_BYTES: Final = 64 * MIB
MAX_SCRIPT_SOURCE_BYTES: Final = MIB
MAX_SCRIPT_REPLY_DEPTH: Final = 128
# The arguments of one script's writes. Once a log entry's scripts pass it, no other one starts.
MAX_SCRIPT_WRITTEN_BYTES: Final = 256 * MIB
# EVAL caches this many scripts, and evicts the oldest. SCRIPT LOAD's scripts are never evicted.
MAX_EVAL_CACHED_SCRIPTS: Final = 500
MAX_LIBRARY_FUNCTIONS: Final = 10_000

# --- Shards ---

MAX_REMOVED_SHARD_TOKENS: Final = 256
# Records hold log times, so a move shifts TTLs and idle times by the difference between two shards.
MAX_SHARD_CLOCK_DIFFERENCE_MS: Final = 3000

# --- Users ---

MAX_USER_RULES: Final = 1024
MAX_USER_RULE_BYTES: Final = 128 * 1024
# A login may take one slow hash for each of a user's passwords.
MAX_USER_PASSWORDS: Final = 16
