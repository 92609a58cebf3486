"""Runs scripts with a result that does not depend on which scripts this node ran before.

A script first runs in a sandbox that all scripts share. If it is slow or short of memory there, it
starts again in a new sandbox. Both give the same result, and only the new one enforces the limit
on memory.
"""

from typing import Final, final

from tidelog_node.format_constants import (
    MAX_SCRIPT_MEMORY_BYTES,
    MAX_SCRIPT_REPLY_DEPTH,
    MAX_SCRIPT_STRING_BYTES,
    MAX_SCRIPT_WORK_UNITS,
)
from tidelog_node.limits import MIB
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.scripting.programs import LuaProgram
from tidelog_node.scripting.run import ScriptRun
from tidelog_node.scripting.sandbox import OUT_OF_MEMORY, LuaSandbox, SlowScriptError
from tidelog_node.scripting.tokens import ScriptMemoryError, Token, format_line

_MAX_CACHED_PROGRAM_BYTES: Final = 64 * MIB
_PROGRAM_OVERHEAD_BYTES: Final = 1024
# The shared sandbox is replaced if its loaded chunks alone take more than this.
_MAX_LOADED_BYTES: Final = 12 * MIB
_MIN_GARBAGE_BYTES: Final = MIB
_MAX_ERROR_BYTES: Final = 64 * 1024

_ABORT_MESSAGES: Final[dict[Token, bytes]] = {
    b"work": b"the script exceeded the limit on its work, which is a few seconds of computation",
    b"memory": b"the script exceeded the limit of %d MiB of memory, or of %d MiB for one string"
    % (MAX_SCRIPT_MEMORY_BYTES // MIB, MAX_SCRIPT_STRING_BYTES // MIB),
    b"depth": b"the script's reply is nested more than %d levels deep" % MAX_SCRIPT_REPLY_DEPTH,
}


class ScriptError(Exception):
    """A script failed. `position` is a chunk's name and a line, or empty if unknown."""

    def __init__(self, text: bytes, position: bytes) -> None:
        super().__init__(text)
        self.text = text
        self.position = position

    def to_reply(self, script_name: bytes) -> CommandError:
        suffix = b", on %b." % self.position if self.position else b""
        return CommandError(b"%b script: %b%b" % (self.text, script_name, suffix))


@final
class ScriptEngine:
    """Caches compiled programs, and runs them. None of its state is replicated."""

    def __init__(self, preemption: Preemption) -> None:
        self.max_work_units = MAX_SCRIPT_WORK_UNITS
        self._preemption = preemption
        self._programs: dict[bytes, LuaProgram] = {}
        self._program_bytes = 0
        self._sandbox: LuaSandbox | None = None
        # The functions that are loaded in `_sandbox`, by the key of their program.
        self._chunks: dict[bytes, object] = {}
        self._collection_threshold_bytes = 0

    def find_program(self, key: bytes) -> LuaProgram | None:
        return self._programs.get(key)

    def add_program(self, program: LuaProgram) -> None:
        if self._program_bytes > _MAX_CACHED_PROGRAM_BYTES:
            self.clear_programs()
        self._programs[program.key] = program
        self._program_bytes += len(program.bytecode) + _PROGRAM_OVERHEAD_BYTES

    def clear_programs(self) -> None:
        self._programs.clear()
        self._program_bytes = 0

    def run_program(
        self, program: LuaProgram, function_name: bytes | None, run: ScriptRun, max_work_units: int
    ) -> Reply:
        """Return the reply, or raise ScriptError.

        `function_name` is None for a script, and empty to describe a library's functions.
        """
        try:
            results = self._run_in_shared_sandbox(program, function_name, run, max_work_units)
        except (ScriptMemoryError, SlowScriptError):
            results = None
        if results is None:
            self._collect_shared_garbage()
            run.restart()
            results = self._run_in_new_sandbox(program, function_name, run, max_work_units)
        if not isinstance(results, tuple):
            return run.build_scalar_reply(results)
        status = results[0]
        if status == b"ok":
            return run.build_reply(results[1:])
        if status == b"abort":
            raise ScriptError(b"ERR " + _ABORT_MESSAGES[results[1]], b"")
        text, position = results[1], results[2]
        assert isinstance(text, bytes) and isinstance(position, bytes)
        raise ScriptError(
            format_line(text[:_MAX_ERROR_BYTES]), format_line(position[:_MAX_ERROR_BYTES])
        )

    def _run_in_shared_sandbox(
        self, program: LuaProgram, function_name: bytes | None, run: ScriptRun, max_work_units: int
    ) -> object:
        self._collect_shared_garbage()
        sandbox = self._sandbox
        if sandbox is None:
            sandbox = self._sandbox = LuaSandbox(True, self._preemption)
            self._collection_threshold_bytes = 2 * _MIN_GARBAGE_BYTES
        chunk = self._chunks.get(program.key)
        if chunk is None:
            chunk = self._chunks[program.key] = sandbox.load_chunk(program.bytecode)
        return sandbox.run_chunk(chunk, function_name, max_work_units, run)

    def _run_in_new_sandbox(
        self, program: LuaProgram, function_name: bytes | None, run: ScriptRun, max_work_units: int
    ) -> object:
        sandbox = LuaSandbox(False, self._preemption)
        try:
            chunk = sandbox.load_chunk(program.bytecode)
            results = sandbox.run_chunk(chunk, function_name, max_work_units, run)
        except ScriptMemoryError:
            results = OUT_OF_MEMORY
        # Closing the runtime would free everything in one step, which cannot be suspended.
        sandbox.collect_garbage()
        return results

    def _collect_shared_garbage(self) -> None:
        sandbox = self._sandbox
        if sandbox is None or sandbox.get_memory_bytes() < self._collection_threshold_bytes:
            return
        sandbox.collect_garbage()
        live_bytes = sandbox.get_memory_bytes()
        self._collection_threshold_bytes = 2 * live_bytes + _MIN_GARBAGE_BYTES
        if live_bytes > _MAX_LOADED_BYTES:
            self._chunks.clear()
            sandbox.collect_garbage()
            self._sandbox = None
