"""RESP encoding for the load generator, and a blocking connection for setup."""

import socket

import hiredis

TIMEOUT_SECONDS = 60


class BenchError(Exception):
    """A server's reply was wrong or missing, so the measurement is invalid."""


def encode_bulk_strings(*args):
    encoded = (arg if isinstance(arg, bytes) else str(arg).encode() for arg in args)
    return b"".join(b"$%d\r\n%b\r\n" % (len(arg), arg) for arg in encoded)


def encode_command(*args):
    return b"*%d\r\n%b" % (len(args), encode_bulk_strings(*args))


def open_socket(address, tls=None):
    connection = socket.create_connection(address, TIMEOUT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return tls.wrap_socket(connection, server_hostname=address[0]) if tls else connection


class BlockingConnection:
    """Parses every reply and raises on an error. It is too slow to generate load."""

    def __init__(self, address, tls=None):
        self.socket = open_socket(address, tls)
        self.lines_received = 0
        self._reader = hiredis.Reader()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.socket.close()

    def call(self, *args):
        self.socket.sendall(encode_command(*args))
        return self.receive()

    def run_pipeline(self, commands, depth=1000):
        """Send any number of encoded commands, and return their replies."""
        replies = []
        for start in range(0, len(commands), depth):
            batch = commands[start : start + depth]
            self.socket.sendall(b"".join(batch))
            replies += [self.receive() for _ in batch]
        return replies

    def receive(self):
        while (reply := self._reader.gets()) is False:
            data = self.socket.recv(1 << 16)
            if not data:
                raise BenchError("the server closed the connection")
            self.lines_received += data.count(b"\n")
            self._reader.feed(data)
        if isinstance(reply, hiredis.ReplyError):
            raise BenchError(f"the server replied {reply}")
        return reply


def check_equal(description, actual, expected):
    if actual != expected:
        raise BenchError(f"{description} is {actual!r}, not {expected!r}")
