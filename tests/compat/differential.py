"""Differential testing: sends the same commands to Redis (the oracle) and to a cluster."""

import time

from tests.support.redis_command_generator import ApproximateTrimCommand, RedisCommandGenerator
from tests.support.reply_normalization import normalize_reply
from tests.support.resp_client import RespClient, format_command, format_reply

PROTOCOLS = (2, 3)
DELIVERY_COMMANDS = (b"XREADGROUP", b"XCLAIM", b"XAUTOCLAIM")
SHRINK_TIMEOUT_SECONDS = 10


class ClientPair:
    """One connection to each system, both of which receive the same commands."""

    def __init__(self, oracle_port, port, protocol):
        self.oracle = RespClient(oracle_port, protocol)
        self.tidelog = RespClient(port, protocol)

    def close(self):
        self.oracle.close()
        self.tidelog.close()

    def run_commands(self, commands):
        """Return (arguments, oracle reply, Tidelog reply) for each executed command."""
        self.oracle.send(*commands)
        self.tidelog.send(*commands)
        rows = [(args, self.oracle.read(), self.tidelog.read()) for args in commands]
        if any(args[0].upper() in DELIVERY_COMMANDS for args in commands):
            # Deliveries are ordered by time, so two rounds must not share a millisecond.
            time.sleep(0.001)
        return list(_unpack_transactions(rows))


def _unpack_transactions(rows):
    """Pair each reply inside EXEC with its command, which determines how it is normalized."""
    queued = []
    for args, expected, actual in rows:
        if expected == "+QUEUED":
            queued.append(args)
        elif args[0].upper() in (b"EXEC", b"DISCARD"):
            commands, queued = queued, []
            if all(isinstance(r, list) and len(r) == len(commands) for r in (expected, actual)):
                yield from zip(commands, expected, actual, strict=True)
                continue
        yield args, expected, actual


def find_first_difference(rows):
    for args, expected, actual in rows:
        if (
            isinstance(args, ApproximateTrimCommand)
            and isinstance(expected, int)
            and isinstance(actual, int)
        ):
            continue
        expected_text = format_reply(normalize_reply(args, expected))
        try:
            actual_text = format_reply(normalize_reply(args, actual))
        except (TypeError, ValueError, IndexError):
            actual_text = format_reply(actual)
        if actual_text != expected_text:
            return f"{format_command(args)}\n  Redis:   {expected_text}\n  Tidelog: {actual_text}"
    return None


class DifferentialHarness:
    """One `ClientPair` for each node and protocol version. It starts from empty databases."""

    def __init__(self, oracle_port, ports):
        self._oracle_port = oracle_port
        self._ports = ports
        self._pairs = {}
        self.run_commands((ports[0], 2), [[b"FLUSHALL"]])

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for port in self._ports:
            self.disconnect(port)

    def disconnect(self, port):
        for protocol in PROTOCOLS:
            if pair := self._pairs.pop((port, protocol), None):
                pair.close()

    def run_commands(self, route, commands):
        if route not in self._pairs:
            self._pairs[route] = ClientPair(self._oracle_port, *route)
        return self._pairs[route].run_commands(commands)


def find_difference(oracle_port, ports, seed, rounds, restart=None):
    """Return a report of the first difference, or None. Calls `restart(port)` at the midpoint."""
    generator = RedisCommandGenerator(seed)
    history = []
    with DifferentialHarness(oracle_port, ports) as harness:
        for round_index in range(rounds):
            if restart and round_index == rounds // 2:
                port = ports[seed % len(ports)]
                harness.disconnect(port)
                restart(port)
            route = (generator.choose(*ports), generator.choose(*PROTOCOLS))
            history.append((route, generator.generate_round()))
            rows = harness.run_commands(*history[-1])
            if difference := find_first_difference(rows):
                report = _shrink_history(oracle_port, ports, history, difference)
                return f"seed {seed}, round {round_index}:\n{report}"
            for args, expected, _ in rows:
                generator.observe_reply(args, expected)
    return None


def _shrink_history(oracle_port, ports, history, difference):
    """Minimize `history` by removing rounds while the same command still differs."""
    command = difference.partition("\n  Redis:")[0]

    def replay_rounds(rounds):
        with DifferentialHarness(oracle_port, ports) as harness:
            new_difference = next(
                filter(None, (find_first_difference(harness.run_commands(*r)) for r in rounds)), ""
            )
        return new_difference if new_difference.startswith(command) else None

    deadline = time.monotonic() + SHRINK_TIMEOUT_SECONDS
    removed_count = len(history) // 2
    while removed_count and time.monotonic() < deadline:
        start = len(history) - 1 - removed_count
        while start > -removed_count and time.monotonic() < deadline:
            candidate = history[: max(start, 0)] + history[start + removed_count :]
            if new_difference := replay_rounds(candidate):
                history, difference = candidate, new_difference
            start -= removed_count
        removed_count //= 2
    lines = [
        f"  node {ports.index(port) + 1}, RESP{protocol}> {format_command(args)}"
        for (port, protocol), commands in history
        for args in commands
    ]
    return "\n".join([*lines, f"differs at {difference}"])
