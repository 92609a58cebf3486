"""The replicated libraries of functions. FUNCTION FLUSH starts a new generation of records.

FUNCTIONS | "#"                                       generation (8)
FUNCTIONS | generation (8) | "s" | library name       the source
FUNCTIONS | generation (8) | "l" | library name       each function's name, description and flags
FUNCTIONS | generation (8) | "f" | lower-case name    the library's name and SHA-1, and the flags

The last two are MessagePack arrays.
"""

from collections.abc import Iterator
from typing import Final, TypeAlias, final

import msgspec

from tidelog_node.keyspace.layout import FUNCTIONS, pack_u64
from tidelog_node.storage.overlay import MAX_KEY_BYTES, Overlay, get_prefix_end

# A function's name, description and flags.
FunctionInfo: TypeAlias = tuple[bytes, bytes | None, list[bytes]]
# The name and the SHA-1 of a function's library, and the function's flags.
FunctionLocation: TypeAlias = tuple[bytes, bytes, list[bytes]]

_GENERATION_KEY: Final = FUNCTIONS + b"#"
_SOURCE: Final = b"s"
_LIBRARY: Final = b"l"
_FUNCTION: Final = b"f"
_SCAN_BATCH_SIZE: Final = 256
_MAX_CACHED_LOCATIONS: Final = 4096


@final
class FunctionLibrary:
    """A library whose code has run once, to register its functions."""

    def __init__(
        self, name: bytes, digest: bytes, source: bytes, functions: list[FunctionInfo]
    ) -> None:
        self.name = name
        self.digest = digest
        self.source = source
        self.functions = functions


@final
class LibraryStore:
    """Libraries by their name, and functions by their name in any case."""

    def __init__(self, records: Overlay) -> None:
        self._records = records
        self._generation = int.from_bytes(records.get(_GENERATION_KEY) or b"", "big")
        # A cache of the "f" records, by the name as a caller spelled it.
        self._locations: dict[bytes, FunctionLocation] = {}

    def find_function(self, name: bytes) -> FunctionLocation | None:
        location = self._locations.get(name)
        if location is not None:
            return location
        record = self._read_record(_FUNCTION, name[:MAX_KEY_BYTES].lower())
        if record is None:
            return None
        if len(self._locations) == _MAX_CACHED_LOCATIONS:
            self._locations.clear()
        library_name, digest, flags = msgspec.msgpack.decode(record)
        self._locations[name] = (library_name, digest, flags)
        return library_name, digest, flags

    def get_source(self, library_name: bytes) -> bytes:
        source = self._read_record(_SOURCE, library_name)
        if source is None:
            raise self._records.build_corruption_error(f"library {library_name!r} has no source")
        return source

    def get_functions(self, library_name: bytes) -> list[FunctionInfo]:
        """The list is empty if there is no such library."""
        record = self._read_record(_LIBRARY, library_name)
        rows = [] if record is None else msgspec.msgpack.decode(record)
        self._records.preemption.add_work(len(rows))
        return [(name, description, flags) for name, description, flags in rows]

    def iterate_library_names(self) -> Iterator[bytes]:
        prefix = start = self._get_key(_LIBRARY, b"")
        while True:
            keys = self._records.scan_keys(start, get_prefix_end(prefix), _SCAN_BATCH_SIZE)
            for key in keys:
                yield key[len(prefix) :]
            if len(keys) < _SCAN_BATCH_SIZE:
                return
            start = keys[-1] + b"\0"

    def add_library(self, library: FunctionLibrary) -> None:
        """Neither the library nor any of its functions may exist."""
        records = self._records
        records.put(self._get_key(_SOURCE, library.name), library.source)
        records.put(
            self._get_key(_LIBRARY, library.name), msgspec.msgpack.encode(library.functions)
        )
        for name, _, flags in library.functions:
            location = msgspec.msgpack.encode([library.name, library.digest, flags])
            records.put(self._get_key(_FUNCTION, name.lower()), location)

    def delete_library(self, library_name: bytes) -> bool:
        functions = self.get_functions(library_name)
        self._locations.clear()
        for name, _, _ in functions:
            self._records.delete(self._get_key(_FUNCTION, name.lower()))
        if functions:
            self._records.delete(self._get_key(_SOURCE, library_name))
            self._records.delete(self._get_key(_LIBRARY, library_name))
        return bool(functions)

    def flush(self) -> None:
        self._records.drop_prefix(FUNCTIONS + pack_u64(self._generation))
        self._generation += 1
        self._locations.clear()
        self._records.put(_GENERATION_KEY, pack_u64(self._generation))

    def _read_record(self, kind: bytes, name: bytes) -> bytes | None:
        key = self._get_key(kind, name)
        return self._records.get(key) if len(key) <= MAX_KEY_BYTES else None

    def _get_key(self, kind: bytes, name: bytes) -> bytes:
        return FUNCTIONS + pack_u64(self._generation) + kind + name
