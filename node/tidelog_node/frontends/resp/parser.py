"""An incremental parser of RESP commands, without I/O.

Each declared length is validated before memory is allocated for it. Parsed arguments are never
parsed again, and input fragments are joined only when they complete an argument, so parsing takes
linear time however the input is fragmented.
"""

import re
from collections import deque
from typing import Final

from mypy_extensions import i64

from tidelog_node.frontends.resp.inline import split_inline_command
from tidelog_node.limits import MAX_ARGUMENTS, MAX_ENTRY_BYTES, MAX_REQUEST_BYTES, MIB
from tidelog_node.protocol.digits import DOLLAR, STAR
from tidelog_node.protocol.framing import CR, LF, read_length

MAX_LINE_BYTES: Final = 64 * 1024
UNAUTHENTICATED_MAX_ARGUMENTS: Final = 10
UNAUTHENTICATED_MAX_BULK_BYTES: Final = 16 * 1024

# Redis also rejects input above these limits, so the error message is exactly Redis's.
_REDIS_MAX_ARGUMENTS: Final = 2**31 - 1
_REDIS_MAX_BULK_BYTES: Final = 512 * MIB

# The estimated memory overhead of a parsed argument.
ARGUMENT_BYTES: Final = 48

_SMALL_FRAGMENT_BYTES: Final = 4096
_INTEGER_PATTERN: Final = re.compile(rb"0|-?[1-9][0-9]{0,17}")
# A web page can make a browser send HTTP to this port, with commands in the request body.
_HTTP_PATTERN: Final = re.compile(rb"(?i)post\s|host:|[a-z]+ \S+ http/\d\.\d\r$")
_TLS_RECORD_PREFIX: Final = b"\x16\x03"


class ProtocolError(Exception):
    """The input is malformed or exceeds a limit, so the connection must close."""

    def __init__(self, message: bytes) -> None:
        super().__init__(message)
        self.text = b"ERR Protocol error: " + message


class ForeignProtocolError(Exception):
    """The client sent HTTP or TLS. The connection is closed without a reply."""


class RespParser:
    """Buffers one connection's input and splits it into commands."""

    def __init__(self) -> None:
        # An unauthenticated client has much lower size limits.
        self.is_authenticated = True
        self.data = b""
        self.position: i64 = 0
        self.received_bytes: i64 = 0
        # The number of arguments of the current command that are not parsed yet.
        self.remaining_argument_count: i64 = 0
        # The total number of parsed arguments, as a measure of work.
        self.argument_count: i64 = 0
        self._args: list[bytes] = []
        self._command_start_offset: i64 = 0
        # Input received after `data`.
        self._fragments: deque[bytes] = deque()
        self._fragment_bytes: i64 = 0
        # Parsing cannot progress until this many unparsed bytes are available.
        self._required_bytes: i64 = 1

    def feed(self, data: bytes) -> None:
        self.received_bytes += len(data)
        if self._fragment_bytes == 0 and self.position == len(self.data):
            self.data = data
            self.position = 0
            return
        self._fragment_bytes += len(data)
        if self._fragments and len(self._fragments[-1]) < _SMALL_FRAGMENT_BYTES:
            data = self._fragments.pop() + data
        self._fragments.append(data)

    def clear(self) -> None:
        self.data = b""
        self.position = self._fragment_bytes = 0
        self._fragments.clear()
        self._args = []

    def get_unparsed_bytes(self) -> i64:
        return len(self.data) - self.position + self._fragment_bytes

    def get_parsed_bytes(self) -> i64:
        return self.received_bytes - self.get_unparsed_bytes()

    def get_memory_bytes(self) -> i64:
        """Return the memory of the buffered input and of an incomplete command's arguments."""
        size_bytes: i64 = len(self.data) + self._fragment_bytes
        if self.remaining_argument_count:
            size_bytes += self.get_parsed_bytes() - self._command_start_offset
            size_bytes += len(self._args) * ARGUMENT_BYTES
        return size_bytes

    def release_input(self) -> None:
        """Free `data` if all of it has been parsed."""
        if self.position == len(self.data):
            self.data = b""
            self.position = 0

    def has_input(self) -> bool:
        """Return True if parsing can progress, after moving the fragments it needs into `data`."""
        available_bytes: i64 = len(self.data) - self.position
        if available_bytes >= self._required_bytes:
            return True
        if available_bytes + self._fragment_bytes < self._required_bytes:
            if self.position:
                self.data = self.data[self.position :]
                self.position = 0
            return False
        parts = [self.data[self.position :]] if available_bytes else []
        while available_bytes < self._required_bytes:
            fragment = self._fragments.popleft()
            parts.append(fragment)
            available_bytes += len(fragment)
            self._fragment_bytes -= len(fragment)
        self.data = b"".join(parts)
        self.position = 0
        return True

    def skip_to(self, position: i64) -> None:
        """Skip complete commands that the caller has parsed from `data` itself."""
        self.position = position
        self._required_bytes = 1

    def parse_command(self) -> list[bytes] | None:
        """Return the next command, or None if it is empty or incomplete. Call `has_input` first."""
        self._required_bytes = 1
        if self.remaining_argument_count == 0:
            if self.data[self.position] != STAR:
                return self._read_inline_command()
            if not self._read_array_header():
                return None
        return self._read_arguments()

    def _read_array_header(self) -> bool:
        count, header_end = read_length(self.data, self.position, STAR)
        if count < 0:
            count, header_end = self._read_irregular_length(b"mbulk", b"multibulk")
            if header_end < 0:
                return False
        if count > _REDIS_MAX_ARGUMENTS:
            raise ProtocolError(b"invalid multibulk length")
        if not self.is_authenticated and count > UNAUTHENTICATED_MAX_ARGUMENTS:
            raise ProtocolError(b"unauthenticated multibulk length")
        if count > MAX_ARGUMENTS:
            raise ProtocolError(b"invalid multibulk length: the limit is %d" % MAX_ARGUMENTS)
        self._command_start_offset = self.get_parsed_bytes()
        self.position = header_end
        if count <= 0:
            return False
        self.remaining_argument_count = count
        return True

    def _read_arguments(self) -> list[bytes] | None:
        data = self.data
        args = self._args
        max_size_bytes = (
            i64(MAX_ENTRY_BYTES) if self.is_authenticated else i64(UNAUTHENTICATED_MAX_BULK_BYTES)
        )
        max_end_offset: i64 = (
            self.position + self._command_start_offset - self.get_parsed_bytes() + MAX_REQUEST_BYTES
        )
        while self.remaining_argument_count:
            size_bytes, start = read_length(data, self.position, DOLLAR)
            if size_bytes < 0:
                size_bytes, start = self._read_irregular_bulk_length()
                if start < 0:
                    return None
            end = start + size_bytes + 2
            if size_bytes < 0 or size_bytes > max_size_bytes or end > max_end_offset:
                raise self._build_size_error(size_bytes)
            if end > len(data):
                self._required_bytes = end - self.position
                return None
            if data[end - 2] != CR or data[end - 1] != LF:
                raise ProtocolError(b"expected CRLF after a bulk string")
            args.append(data[start : end - 2])
            self.position = end
            self.remaining_argument_count -= 1
            self.argument_count += 1
        self._args = []
        return args

    def _build_size_error(self, size_bytes: i64) -> ProtocolError:
        if size_bytes < 0 or size_bytes > _REDIS_MAX_BULK_BYTES:
            return ProtocolError(b"invalid bulk length")
        if not self.is_authenticated:
            return ProtocolError(b"unauthenticated bulk length")
        if size_bytes > MAX_ENTRY_BYTES:
            return ProtocolError(b"invalid bulk length: the limit is %d bytes" % MAX_ENTRY_BYTES)
        return ProtocolError(b"too big request: the limit is %d bytes" % MAX_REQUEST_BYTES)

    def _read_irregular_bulk_length(self) -> tuple[i64, i64]:
        prefix = self.data[self.position : self.position + 1]
        if prefix and prefix != b"$":
            raise ProtocolError(b"expected '$', got '%b'" % prefix)
        return self._read_irregular_length(b"bulk", b"bulk")

    def _read_irregular_length(self, short_type_name: bytes, type_name: bytes) -> tuple[i64, i64]:
        """Return a non-canonical header's length and end offset. The end is -1 if incomplete."""
        end = self._find_line_end(b"\r", b"too big %b count string" % short_type_name)
        if end < 0 or end + 1 == len(self.data):
            self._require_more_input()
            return 0, -1
        text = self.data[self.position + 1 : end]
        if self.data[end + 1] != LF or not _INTEGER_PATTERN.fullmatch(text):
            raise ProtocolError(b"invalid %b length" % type_name)
        return int(text), end + 2

    def _read_inline_command(self) -> list[bytes] | None:
        if self.data.startswith(_TLS_RECORD_PREFIX, self.position):
            raise ForeignProtocolError("TLS")
        end = self._find_line_end(b"\n", b"too big inline request")
        if end < 0:
            self._require_more_input()
            return None
        line = self.data[self.position : end]
        self.position = end + 1
        if _HTTP_PATTERN.match(line):
            raise ForeignProtocolError("HTTP")
        args = split_inline_command(line)
        if args is None:
            raise ProtocolError(b"unbalanced quotes in request")
        self.argument_count += len(args)
        return args or None

    def _find_line_end(self, terminator: bytes, too_long_message: bytes) -> i64:
        end: i64 = self.data.find(terminator, self.position, self.position + MAX_LINE_BYTES + 1)
        if end < 0 and len(self.data) - self.position > MAX_LINE_BYTES:
            raise ProtocolError(too_long_message)
        return end

    def _require_more_input(self) -> None:
        self._required_bytes = len(self.data) - self.position + 1
