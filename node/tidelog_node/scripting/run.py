"""One execution of a script: the node's side of each call that the script makes."""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.format_constants import MAX_SCRIPT_MEMORY_BYTES
from tidelog_node.limits import MIB
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError, Reply, Status
from tidelog_node.scripting.instrumentation import MAX_SHORT_STRING_BYTES
from tidelog_node.scripting.tokens import (
    HEADER_LENGTH,
    TOKEN_BYTES,
    ScriptMemoryError,
    Token,
    TokenReader,
    TokenWriter,
    decode_scalar,
    format_number,
    get_token_bytes,
)

# lupa passes a function's arguments in quadratic time, so tokens cross in chunks.
MAX_CHUNK_LENGTH: Final = 128
_MAX_RECORDED_BYTES: Final = 32 * MIB
_RECORDED_CALL_BYTES: Final = 4 * TOKEN_BYTES
# The values of a call's `mode`, other than 2 for RESP2.
_CHECK_PERMISSION_MODE: Final = 0
_RESP3_MODE: Final = 3
# The shapes of a call's reply.
_SCALAR: Final = 0
_FLAT_ARRAY: Final = 1
_STATUS: Final = 2
_ERROR: Final = 3
_TOKENS: Final = 4
_UNITS_PER_ITEM: Final = 50
_NO_TOKENS: Final[list[Token]] = []
_REPLY_TOO_LARGE: Final = b"ERR the reply is too large for a script's memory"


class ScriptHost:
    """What a script can do outside Lua. The base class allows nothing."""

    def __init__(self) -> None:
        # The work of the last command beyond that of any call, in the units of a script's limit.
        self.command_units: i64 = 0

    def execute_command(self, args: list[bytes]) -> Reply:
        """Return the reply, or raise CommandError."""
        raise CommandError(b"ERR This Redis command is not allowed from script")

    def is_command_permitted(self, args: list[bytes]) -> bool:
        """Raise CommandError if `args` is not a command."""
        return False

    def draw_seed(self) -> int:
        return 0

    def write_log(self, level: int, message: bytes) -> None:
        pass


@final
class ScriptRun:
    """Records the replies to a script's calls, so that a restart does not repeat them."""

    def __init__(
        self, host: ScriptHost, keys: list[bytes], args: list[bytes], preemption: Preemption
    ) -> None:
        self._host = host
        self._keys = keys
        self._args = args
        self._preemption = preemption
        # The tokens that Lua is reading, and those that it has written.
        self._unread_tokens = _NO_TOKENS
        self._unread_index = 0
        self._written_tokens = _NO_TOKENS
        # For each call: its result, the size of that result's strings, and its tokens.
        self._recorded_calls: list[tuple[object, i64, list[Token]]] = []
        self._recorded_bytes: i64 = 0
        self._replay_index = 0
        self._is_restarted = False
        self._seed = -1
        self._logged_count = 0
        self._skipped_log_count = 0
        # The size of the strings among the values that a method last returned for Lua.
        self.chunk_bytes: i64 = 0
        self.reply_bytes = 0

    def restart(self) -> None:
        """Prepare to run the script again. It will make the recorded calls first, in order."""
        self._is_restarted = True
        self._written_tokens = _NO_TOKENS
        self._skipped_log_count = self._logged_count

    def append_inputs(self, values: list[Token]) -> None:
        """Append the arguments of `run_in_thread` in `lua/runner.lua`, from `size_bytes` on."""
        keys, args = self._keys, self._args
        if len(keys) + len(args) > MAX_CHUNK_LENGTH:
            writer = TokenWriter(False, self._preemption)
            writer.write_reply([keys, args])
            self._unread_tokens, self._unread_index, self.chunk_bytes = writer.tokens, 0, 0
            return
        self.chunk_bytes = _measure_bytes(keys) + _measure_bytes(args)
        values.append(self.chunk_bytes)
        values.append(len(keys))
        values.extend(keys)
        values.extend(args)

    def call_command(self, values: tuple[Token, ...]) -> object:
        """Return what `receive_reply` in `lua/calls.lua` receives: one token, or a tuple.

        `values` is the call's mode, and then the last chunk of the command.
        """
        written_tokens, self._written_tokens = self._written_tokens, _NO_TOKENS
        self._unread_index = 0
        if self._is_restarted and self._replay_index < len(self._recorded_calls):
            result, self.chunk_bytes, self._unread_tokens = self._recorded_calls[self._replay_index]
            self._replay_index += 1
            return result
        if self._recorded_bytes > _MAX_RECORDED_BYTES and not self._is_restarted:
            raise ScriptMemoryError
        mode = values[0]
        assert isinstance(mode, int)
        args = [_format_argument(token) for token in written_tokens]
        for index in range(1, len(values)):
            args.append(_format_argument(values[index]))
        self._unread_tokens = _NO_TOKENS
        result = self._convert_reply(self._execute_call(mode, args), mode == _RESP3_MODE)
        if not self._is_restarted:
            self._recorded_calls.append((result, self.chunk_bytes, self._unread_tokens))
            self._recorded_bytes += self.chunk_bytes + _RECORDED_CALL_BYTES
        return result

    def read_chunk(self) -> tuple[Token, ...]:
        """Return the arguments of `accept_chunk` in `lua/tokens.lua`."""
        start = self._unread_index
        self._unread_index += MAX_CHUNK_LENGTH
        tokens = self._unread_tokens[start : self._unread_index]
        self.chunk_bytes = _measure_strings(tokens)
        return (self.chunk_bytes, *tokens)

    def write_chunk(self, chunk: tuple[Token, ...]) -> None:
        if self._written_tokens is _NO_TOKENS:
            self._written_tokens = []
        self._written_tokens.extend(chunk)

    def build_reply(self, last_chunk: tuple[Token, ...]) -> Reply:
        self.write_chunk(last_chunk)
        reader = TokenReader(self._written_tokens, self._preemption)
        reply = reader.read_reply()
        self.reply_bytes = reader.size_bytes
        return reply

    def build_scalar_reply(self, token: Token) -> Reply:
        self.reply_bytes = get_token_bytes(token)
        return decode_scalar(token)

    def get_seed(self) -> int:
        if self._seed < 0:
            self._seed = self._host.draw_seed()
        return self._seed

    def write_log(self, level: int, message: bytes) -> None:
        if self._skipped_log_count:
            self._skipped_log_count -= 1
        else:
            self._logged_count += 1
            self._host.write_log(level, message)

    def _convert_reply(self, reply: Reply, is_resp3: bool) -> object:
        if isinstance(reply, bytes):
            return self._convert_scalar(reply)
        if isinstance(reply, int):
            return self._convert_scalar(float(reply))
        if reply is None and not is_resp3:
            return self._convert_scalar(False)
        if isinstance(reply, Status):
            return self._convert_text(_STATUS, reply.text)
        if isinstance(reply, CommandError):
            return self._convert_text(_ERROR, reply.text)
        writer = TokenWriter(is_resp3, self._preemption)
        try:
            writer.write_reply(reply)
        except ScriptMemoryError:
            # The command has taken effect, so this must not restart the script.
            self._host.command_units += MAX_SCRIPT_MEMORY_BYTES
            return self._convert_text(_ERROR, _REPLY_TOO_LARGE)
        tokens = writer.tokens
        if len(tokens) == 1:
            return self._convert_scalar(tokens[0])
        self._recorded_bytes += writer.size_bytes
        if not writer.is_flat_array(MAX_CHUNK_LENGTH):
            self._unread_tokens, self.chunk_bytes = tokens, 0
            return (_TOKENS, self._host.command_units, 0)
        # These three values replace the array's header.
        tokens[0] = _FLAT_ARRAY
        tokens[1] = self._host.command_units + _UNITS_PER_ITEM * (len(tokens) - HEADER_LENGTH)
        tokens[2] = self.chunk_bytes = _measure_strings(tokens)
        return tuple(tokens)

    def _convert_scalar(self, token: Token) -> object:
        self.chunk_bytes = len(token) if isinstance(token, bytes) else 0
        if self._host.command_units == 0 and self.chunk_bytes <= MAX_SHORT_STRING_BYTES:
            return token
        return (_SCALAR, self._host.command_units, self.chunk_bytes, token)

    def _convert_text(self, shape: int, text: bytes) -> object:
        self.chunk_bytes = len(text)
        return (shape, self._host.command_units, self.chunk_bytes, text)

    def _execute_call(self, mode: int, args: list[bytes]) -> Reply:
        self._host.command_units = 0
        try:
            if mode == _CHECK_PERMISSION_MODE:
                return 1 if self._host.is_command_permitted(args) else 0
            return self._host.execute_command(args)
        except CommandError as error:
            return error.with_traceback(None)


def _format_argument(token: Token) -> bytes:
    if isinstance(token, bytes):
        return token
    assert isinstance(token, (int, float))
    return format_number(token)


def _measure_bytes(strings: list[bytes]) -> i64:
    size_bytes: i64 = 0
    for string in strings:
        size_bytes += len(string)
    return size_bytes


def _measure_strings(values: list[Token]) -> i64:
    size_bytes: i64 = 0
    for value in values:
        if isinstance(value, bytes):
            size_bytes += len(value)
    return size_bytes
