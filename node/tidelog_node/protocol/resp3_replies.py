"""The replies that only a script returns. `to_generic` gives their RESP2 form."""

from tidelog_node.protocol.replies import Reply, StructuredReply


class Resp3Scalar(StructuredReply):
    """A boolean, a big number or a verbatim string."""

    def __init__(self, resp3_encoding: bytes, resp2_reply: Reply) -> None:
        self.resp3_encoding = resp3_encoding
        self._resp2_reply = resp2_reply

    def to_generic(self) -> Reply:
        return self._resp2_reply


def create_boolean(value: bool) -> Resp3Scalar:
    return Resp3Scalar(b"#t\r\n" if value else b"#f\r\n", 1 if value else 0)


def create_big_number(digits: bytes) -> Resp3Scalar:
    return Resp3Scalar(b"(%b\r\n" % digits, digits)


def create_verbatim_string(text_format: bytes, text: bytes) -> Resp3Scalar:
    return Resp3Scalar(b"=%d\r\n%b:%b\r\n" % (len(text) + 4, text_format[:3].ljust(3), text), text)
