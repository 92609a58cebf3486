"""Password hashing: Argon2id of a password's SHA-256, computed outside the event loop."""

import asyncio
import hmac
import secrets
from base64 import b64decode
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Final
from weakref import WeakValueDictionary

from argon2.low_level import Type, hash_secret

from tidelog_node.acl.accounts import Account, is_salted_hash

_SALT_BYTES: Final = 16
_MAX_CACHED_HASHES: Final = 1024


def compute_salted_hash(sha256: bytes, salt: bytes) -> bytes:
    """Return the Argon2id hash, which takes tens of milliseconds.

    The cost parameters are those that OWASP recommends. `is_salted_hash` accepts no others.
    """
    return hash_secret(
        sha256, salt, time_cost=2, memory_cost=19456, parallelism=1, hash_len=32, type=Type.ID
    )


def get_salt(salted_hash: bytes) -> bytes:
    return b64decode(salted_hash.split(b"$")[-2] + b"==")


class PasswordHasher:
    """Computes one hash at a time, which bounds CPU and memory, with fair queueing."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "password")
        self._salt_key = secrets.token_bytes(32)
        self._cache: dict[tuple[bytes, bytes], bytes] = {}
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def choose_salt(self, account: Account) -> bytes:
        """Return the salt for a new password of `account`.

        All passwords of a user share one salt, so a login computes a single hash and ACL rules can
        be applied by comparing hashes. A user's first salt is unpredictable but, within this
        process, deterministic for the name, because one transaction may add a password and then
        remove it.
        """
        for stored_hash in account.password_hashes:
            if is_salted_hash(stored_hash):
                return get_salt(stored_hash)
        return hmac.digest(self._salt_key, account.name, "sha256")[:_SALT_BYTES]

    async def compute_hash(
        self, sha256: bytes, salt: bytes, host: str = "", queue_id: Hashable = None
    ) -> bytes:
        """Return the salted hash. Scheduling is round-robin by `host`, and then by `queue_id`."""
        key = (sha256, salt)
        if key in self._cache:
            return self._cache[key]
        # Each lock is FIFO and admits one waiter to the next lock, which gives round-robin order.
        async with self._get_lock((host, queue_id)), self._get_lock(host), self._get_lock(None):
            if key not in self._cache:
                self._cache[key] = await asyncio.get_running_loop().run_in_executor(
                    self._executor, compute_salted_hash, sha256, salt
                )
                if len(self._cache) > _MAX_CACHED_HASHES:
                    del self._cache[next(iter(self._cache))]
            return self._cache[key]

    def _get_lock(self, lock_id: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(lock_id, asyncio.Lock())
