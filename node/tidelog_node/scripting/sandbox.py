"""A Lua runtime with the modules of `lua/` loaded, and the functions that they call on the node."""

from collections.abc import Callable
from functools import partial
from hashlib import sha1
from typing import Any, Final, NoReturn, final

from lupa.lua51 import LuaMemoryError, LuaRuntime

from tidelog_node.format_constants import (
    MAX_SCRIPT_MEMORY_BYTES,
    MAX_SCRIPT_REPLY_DEPTH,
    MAX_SCRIPT_STRING_BYTES,
)
from tidelog_node.limits import MIB
from tidelog_node.monotonic_clock import read_monotonic_seconds
from tidelog_node.preemption import Preemption
from tidelog_node.scripting.compiler import LuaCompileError, compile_module, compile_script
from tidelog_node.scripting.exact_math import compute_function
from tidelog_node.scripting.instrumentation import MAX_SHORT_STRING_BYTES, POWER_IDENTITY
from tidelog_node.scripting.run import MAX_CHUNK_LENGTH, ScriptRun
from tidelog_node.scripting.tokens import ScriptMemoryError, Token
from tidelog_node.scripting.worker import LuaWorker

# In dependency order. `runner` follows them.
_MODULES: Final = (  # noqa: SIM905
    "meter arguments base table math matcher string format binary bit struct cmsgpack "
    "json_encoder json_decoder cjson tokens calls redis"
).split()
_UNMETERED_MODULES: Final = ("meter", "calls")
# A run leaves the shared sandbox well before a new one would first collect its garbage, so it
# behaves identically in both until then.
_SHARED_THRESHOLD_BYTES: Final = 32 * MIB
_COLLECTION_THRESHOLD_BYTES: Final = 64 * MIB
# Lua's allocator fails beyond these. They bound what a script allocates between two checks.
_SHARED_ALLOCATOR_BYTES: Final = 96 * MIB
_ALLOCATOR_BYTES: Final = 3 * MAX_SCRIPT_MEMORY_BYTES + MAX_SCRIPT_STRING_BYTES
_CHUNK_HEADROOM_BYTES: Final = MIB
# Lua normally reports its work every 0.1 ms. Keys whose hashes collide slow it down gradually, so
# a run leaves the shared sandbox long before one instruction could block the node.
_MAX_SHARED_SLICE_SECONDS: Final = 0.004
_UNITS_PER_MICROSECOND: Final = 200
_CREATION_MICROSECONDS: Final = 2000

# The results of a run that was aborted for its memory.
OUT_OF_MEMORY: Final[object] = (b"abort", b"memory")


class SlowScriptError(Exception):
    """A run is too slow for the shared sandbox, which runs on the node's own thread."""


def compute_sha1(data: bytes) -> bytes:
    return sha1(data, usedforsecurity=False).hexdigest().encode()


@final
class LuaSandbox:
    """Runs instrumented bytecode. Unless it is shared, it does so on a worker thread."""

    def __init__(self, is_shared: bool, preemption: Preemption) -> None:
        preemption.add_work(_CREATION_MICROSECONDS)
        self._max_bytes = _SHARED_ALLOCATOR_BYTES if is_shared else _ALLOCATOR_BYTES
        self._worker = None if is_shared else LuaWorker(preemption)
        self._callbacks = _HostCallbacks(preemption, self._worker, self._max_bytes)
        self._runtime = runtime = LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            attribute_filter=_deny_attribute,
            unpack_returned_tuples=True,
            max_memory=0,
        )
        self._get_memory_used = runtime.get_memory_used
        native = runtime.globals()
        shared_table = runtime.table_from(self._callbacks.build_settings(is_shared), recursive=True)
        environment = shared_table[b"environment"]
        for name in _MODULES:
            module = runtime.compile(compile_module(name, name not in _UNMETERED_MODULES))
            native[b"setfenv"](module, environment)(native, shared_table)
        del module
        self._load_chunk, self._run_chunk, self._collect_garbage = runtime.execute(
            compile_module("runner", False), native, shared_table
        )
        runtime.set_max_memory(self._max_bytes, True)

    def get_memory_bytes(self) -> int:
        size_bytes: int = self._get_memory_used(True)
        return size_bytes

    def load_chunk(self, bytecode: bytes) -> object:
        """Return the Lua function of `bytecode`, which is valid only in this sandbox."""
        self._runtime.set_max_memory(0)
        chunk = self._load_chunk(bytecode)
        self._runtime.set_max_memory(self._max_bytes, True)
        return chunk

    def run_chunk(
        self, chunk: object, function_name: bytes | None, max_work_units: int, run: ScriptRun
    ) -> object:
        """Return what `run_chunk` in `lua/runner.lua` returns: one token, or a tuple.

        Raise ScriptMemoryError or SlowScriptError if the run needs a sandbox of its own.
        """
        callbacks = self._callbacks
        callbacks.run, callbacks.sandbox = run, self
        try:
            args: list[Token] = [max_work_units, chunk, function_name]
            run.append_inputs(args)
            callbacks.require_headroom(run.chunk_bytes)
            if self._worker is None:
                callbacks.slice_start_seconds = read_monotonic_seconds()
                results = self._run_chunk(*args)
            else:
                results = self._worker.run_job(partial(self._run_chunk, *args))
        except LuaMemoryError:
            results = OUT_OF_MEMORY
        finally:
            callbacks.run, callbacks.sandbox = None, None
        callbacks.raise_failure()
        if isinstance(results, tuple) and results == OUT_OF_MEMORY:
            raise ScriptMemoryError
        return results

    def collect_garbage(self) -> None:
        self._runtime.set_max_memory(0)
        if self._worker is None:
            self._collect_garbage()
        else:
            self._worker.run_job(self._collect_garbage)
        self._runtime.set_max_memory(self._max_bytes, True)
        self._callbacks.raise_failure()


@final
class _HostCallbacks:
    """The functions that Lua calls on the node.

    The runtime refers to them, so they refer to its sandbox only during a run. A reference cycle
    would keep a discarded runtime's memory until Python's next full collection, which is rare.
    """

    def __init__(self, preemption: Preemption, worker: LuaWorker | None, max_bytes: int) -> None:
        self.run: ScriptRun | None = None
        self.sandbox: LuaSandbox | None = None
        # When Lua last reported its work, plus the time that it has since waited for the node.
        self.slice_start_seconds = 0.0
        self._preemption = preemption
        self._worker = worker
        self._max_bytes = max_bytes
        # The exception that a call from Lua raised. Lua would let the script catch it.
        self._failure: BaseException | None = None

    def build_settings(self, is_shared: bool) -> dict[bytes, dict[bytes, object]]:
        functions: dict[bytes, Callable[..., object]] = {
            b"read_chunk": self._read_chunk,
            b"write_chunk": self._write_chunk,
            b"compile": self._compile_source,
            b"draw_seed": self._draw_seed,
            b"log": self._write_log,
            b"compute_sha1": self._compute_sha1,
            b"compute_math": _compute_math,
        }
        call_host: Callable[..., object] = self._call_guarded
        if self._worker is not None:
            call_host = partial(self._call_from_worker, call_host)
        host: dict[bytes, object] = {b"report_work": self._report_work, b"call": call_host}
        for name, function in functions.items():
            host[name] = partial(call_host, function)
        return {
            b"environment": {},
            b"host": host,
            b"limits": {
                b"is_shared": is_shared,
                b"collection_threshold_bytes": (
                    _SHARED_THRESHOLD_BYTES if is_shared else _COLLECTION_THRESHOLD_BYTES
                ),
                b"max_memory_bytes": MAX_SCRIPT_MEMORY_BYTES,
                b"max_string_bytes": MAX_SCRIPT_STRING_BYTES,
                b"max_short_string_bytes": MAX_SHORT_STRING_BYTES,
                b"max_reply_depth": MAX_SCRIPT_REPLY_DEPTH,
                b"max_chunk_length": MAX_CHUNK_LENGTH,
                b"power_identity": POWER_IDENTITY,
            },
        }

    def _call_guarded(self, *values: Any) -> object:
        """Return None instead of raising, on which Lua aborts the script.

        `values` is a function and its arguments, or else the mode of a command and its arguments.
        """
        if self._failure is not None:
            return None
        start_seconds = read_monotonic_seconds()
        try:
            if isinstance(values[0], int):
                return self._call_command(values)
            return values[0](*values[1:])
        except BaseException as error:
            self._failure = error
            return None
        finally:
            self.slice_start_seconds += read_monotonic_seconds() - start_seconds

    def _call_from_worker(self, function: Callable[..., object], *args: Any) -> object:
        assert self._worker is not None
        return self._worker.call_waiting_thread(partial(function, *args))

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            try:
                raise failure
            finally:
                # Its traceback refers to this frame, which would close a reference cycle.
                failure = None

    def _get_run(self) -> ScriptRun:
        assert self.run is not None
        return self.run

    def require_headroom(self, size_bytes: int) -> None:
        """lupa cannot recover if an allocation fails while it converts a value for Lua.

        Besides the value itself, Lua may double its stack or its table of strings.
        """
        assert self.sandbox is not None
        required_bytes = 2 * self.sandbox.get_memory_bytes() + size_bytes + _CHUNK_HEADROOM_BYTES
        if required_bytes > self._max_bytes:
            raise ScriptMemoryError

    def _call_command(self, values: tuple[Token, ...]) -> object:
        run = self._get_run()
        result = run.call_command(values)
        if isinstance(result, (bytes, tuple)):  # Any other result allocates nothing in Lua.
            self.require_headroom(run.chunk_bytes)
        return result

    def _read_chunk(self) -> tuple[Token, ...]:
        run = self._get_run()
        values = run.read_chunk()
        self.require_headroom(run.chunk_bytes)
        return values

    def _write_chunk(self, *chunk: Token) -> bool:
        self._get_run().write_chunk(chunk)
        return True

    def _report_work(self, units: float) -> bool:
        """Return False to abort the script."""
        if self._worker is not None:
            return not self._worker.is_cancelled
        is_slow = read_monotonic_seconds() - self.slice_start_seconds > _MAX_SHARED_SLICE_SECONDS
        if is_slow and self.run is not None:
            self._failure = SlowScriptError()
        if self._failure is None:
            try:
                self._preemption.add_work(int(units) // _UNITS_PER_MICROSECOND)
            except BaseException as error:
                self._failure = error
        self.slice_start_seconds = read_monotonic_seconds()
        return self._failure is None

    def _compile_source(self, source: bytes, chunk_name: bytes) -> tuple[bytes | None, ...]:
        try:
            # A script must not be able to pass its frames off as the sandbox's.
            name = chunk_name + b" " if chunk_name.startswith(b"=sandbox") else chunk_name
            bytecode = compile_script(source, name.replace(b"\0", b" "), self._preemption)
        except LuaCompileError as error:
            self.require_headroom(len(error.text))
            return None, error.text
        self.require_headroom(len(bytecode))
        return (bytecode,)

    def _compute_sha1(self, data: bytes) -> bytes:
        self.require_headroom(0)
        return compute_sha1(data)

    def _draw_seed(self) -> int:
        return self._get_run().get_seed()

    def _write_log(self, level: float, message: bytes) -> bool:
        self._get_run().write_log(int(level), message)
        return True


def _compute_math(name: bytes, *operands: float | None) -> float:
    return compute_function(name.decode(), [float(x) for x in operands if x is not None])


def _deny_attribute(target: object, name: object, is_setting: bool) -> NoReturn:
    raise AttributeError("scripts cannot access Python objects")
