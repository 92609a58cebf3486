"""Reply types that are specific to the RESP front end."""

from collections.abc import Coroutine

from tidelog_node.protocol.replies import Reply, ReplyObject


class PushReply(ReplyObject):
    """A RESP3 push message, which is not the reply to a command. RESP2 encodes it as an array."""

    def __init__(self, items: list[Reply]) -> None:
        self.items = items


class VerbatimReply(ReplyObject):
    """A RESP3 verbatim string, for human-readable text. RESP2 encodes it as a bulk string."""

    def __init__(self, text: bytes) -> None:
        self.text = text


class ReplySequence(ReplyObject):
    """Consecutive replies with no enclosing array. An empty sequence produces no output."""

    def __init__(self, replies: list[Reply]) -> None:
        self.replies = replies


class DeferredReply(ReplyObject):
    """A reply that `coroutine` will return. The coroutine may raise CommandError."""

    def __init__(self, coroutine: Coroutine[None, None, Reply]) -> None:
        self.coroutine = coroutine
