"""Keeps a node from starting if its scripts could give other results than its peers' do."""

import locale
from typing import Final

from tidelog_node.errors import StartError
from tidelog_node.preemption import Preemption
from tidelog_node.scripting.compiler import read_module
from tidelog_node.scripting.engine import ScriptEngine, ScriptError
from tidelog_node.scripting.programs import compile_eval_script
from tidelog_node.scripting.run import ScriptHost, ScriptRun
from tidelog_node.scripting.sandbox import compute_sha1

# Part of the log's format: it must not change within a released cluster version.
_EXPECTED_FINGERPRINT: Final = b"dda1bacc5d86afc26749780a9ae36b90ed42e31a"


def prepare_interpreter() -> None:
    """Select the locale of Lua's character classes, and raise StartError if Lua still differs."""
    locale.setlocale(locale.LC_CTYPE, "C")
    check_fingerprint(compute_fingerprint(read_module("probe")))


def check_fingerprint(fingerprint: bytes) -> None:
    if fingerprint != _EXPECTED_FINGERPRINT:
        raise StartError(
            f"Lua's self-test gave {fingerprint.decode()} instead of "
            f"{_EXPECTED_FINGERPRINT.decode()}, so scripts could make this node diverge; "
            "install lupa's published wheel on a 64-bit system"
        )


def compute_fingerprint(source: bytes) -> bytes:
    """Return the SHA-1 of the string that the script `source` returns, or of its error."""
    preemption = Preemption()
    engine = ScriptEngine(preemption)
    program = compile_eval_script(b"", source, preemption)
    run = ScriptRun(ScriptHost(), [], [], preemption)
    try:
        result = engine.run_program(program, None, run, engine.max_work_units)
    except ScriptError as error:
        result = error.text
    assert isinstance(result, bytes)
    return compute_sha1(result)
