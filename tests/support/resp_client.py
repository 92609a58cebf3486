"""A minimal RESP client whose replies preserve their protocol types.

Bulk strings are bytes, integers are ints and arrays are lists. Statuses, errors and the three nulls
are returned as their protocol line, a str: "+OK", "-ERR syntax error", "$-1", "*-1" and "_".
"""

import select
import shlex
import socket


class Resp3Map(list):
    """A RESP3 map, as alternating keys and values."""


class Resp3Set(list):
    """A RESP3 set, in the order in which it was sent."""


def split_command(line):
    return [argument.encode() for argument in shlex.split(line)]


def format_command(args):
    return shlex.join(argument.decode(errors="backslashreplace") for argument in args)


def format_reply(reply):
    """Format `reply` as one line. Different replies give different lines."""
    if isinstance(reply, list):
        items = " ".join(map(format_reply, reply))
        if isinstance(reply, Resp3Set):
            return f"~[{items}]"
        return f"{{{items}}}" if isinstance(reply, Resp3Map) else f"[{items}]"
    return repr(reply)[1:] if isinstance(reply, bytes) else str(reply)


class RespClient:
    """A blocking connection to a local port."""

    def __init__(self, port, protocol=2):
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        if protocol == 3:
            assert isinstance(self.call("HELLO 3"), Resp3Map)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.close()

    def close(self):
        self._input.close()
        self._socket.close()

    def send(self, *commands):
        """Send `commands` as one pipeline. Each is a string or a list of arguments."""
        frames = []
        for command in commands:
            args = split_command(command) if isinstance(command, str) else command
            frames.append(b"*%d\r\n" % len(args))
            frames += [b"$%d\r\n%b\r\n" % (len(argument), argument) for argument in args]
        self._socket.sendall(b"".join(frames))

    def call(self, command):
        self.send(command)
        return self.read()

    def has_input(self):
        return bool(select.select([self._socket], [], [], 0)[0])

    def read(self):
        line = self._input.readline()
        if not line.endswith(b"\r\n"):
            raise ConnectionError(f"the server closed the connection after {line!r}")
        kind, payload = line[:1], line[1:-2]
        if kind == b":":
            return int(payload)
        if kind in b"+-_,#(" or payload == b"-1":
            return line[:-2].decode(errors="backslashreplace")
        if kind in b"$=":
            return self._input.read(int(payload) + 2)[:-2]
        if kind == b"%":
            return Resp3Map(self.read() for _ in range(2 * int(payload)))
        if kind == b"~":
            return Resp3Set(self.read() for _ in range(int(payload)))
        assert kind in b"*>", line
        return [self.read() for _ in range(int(payload))]
