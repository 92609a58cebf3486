"""Counts the error replies of this process by kind, which is the first word of an error."""

from typing import Final, final

OTHER_KIND: Final = "OTHER"
# The kinds that Tidelog itself replies with. A script can reply with any other.
KNOWN_KINDS: Final = (
    *("BUSYGROUP", "BUSYKEY", "CLUSTERDOWN", "CROSSSLOT", "ERR", "EXECABORT", "EXPIRED", "MOVED"),
    *("NOAUTH", "NOGROUP", "NOPERM", "NOPROTO", "NOQUORUM", "NOSCRIPT", "NOSESSION", "NOSHARD"),
    *("NOSPACE", "NOTOWNER", "OUTOFORDER", "TRYAGAIN", "UNBLOCKED", "UNCERTAIN", "WRONGPASS"),
    *("NOGOODSLAVE", "WRONGTYPE"),
)
_MAX_KIND_BYTES: Final = 32
_MAX_KIND_COUNT: Final = 128


@final
class ErrorCounts:
    """A count for each known kind, for a bounded number of other kinds, and for `OTHER_KIND`."""

    def __init__(self) -> None:
        self.by_kind: dict[str, int] = dict.fromkeys([*KNOWN_KINDS, OTHER_KIND], 0)

    def record_error(self, text: bytes) -> None:
        word = text[:_MAX_KIND_BYTES].partition(b" ")[0]
        kind = word.decode() if word.replace(b"_", b"").isalnum() else OTHER_KIND
        if kind not in self.by_kind and len(self.by_kind) == _MAX_KIND_COUNT:
            kind = OTHER_KIND
        self.by_kind[kind] = self.by_kind.get(kind, 0) + 1

    def get_total_count(self) -> int:
        return sum(self.by_kind.values())

    def get_known_counts(self) -> dict[str, int]:
        """Return counts whose keys are fixed: every unknown kind is added to `OTHER_KIND`."""
        counts = {kind: self.by_kind[kind] for kind in KNOWN_KINDS}
        return counts | {OTHER_KIND: self.get_total_count() - sum(counts.values())}


# Errors are counted where they are encoded, which includes those nested in other replies.
ERROR_COUNTS: Final = ErrorCounts()
