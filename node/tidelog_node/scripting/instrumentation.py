"""Rewrites Lua bytecode so that its work is counted and its results are equal on all machines.

Lua's count hook is not enough: one instruction can compare or concatenate megabytes, and some give
results that depend on addresses or on the processor. The inserted code uses the globals of
`lua/meter.lua`, whose names no Lua source can spell, and registers above the function's own.

The costs here decide where a script is stopped, so they are part of the log's format.
"""

from typing import Final, final

from tidelog_node.preemption import Preemption
from tidelog_node.scripting import bytecode as op
from tidelog_node.scripting.bytecode import (
    CONSTANT_BIT,
    LuaPrototype,
    encode_abc,
    encode_abx,
    encode_jump,
    get_a,
    get_b,
    get_bx,
    get_c,
    get_jump_offset,
    get_opcode,
)

# An operation on a string up to this length costs no more than its instruction.
MAX_SHORT_STRING_BYTES: Final = 256
# `POWER_IDENTITY ^ x` is `x`. The compiler inserts it to prevent constant folding.
POWER_IDENTITY: Final = b"(identity)"

_SCRATCH_REGISTER_COUNT: Final = 4
_JUMP_OPCODES: Final = (op.JMP, op.FORLOOP, op.FORPREP)
# The cost of entering a function or starting an iteration, in addition to its instructions.
_BLOCK_UNITS: Final = 4
# Other instructions cost one unit.
_UNITS_BY_OPCODE: Final = {
    op.SETTABLE: 12,
    op.NEWTABLE: 24,
    op.MOD: 16,
    op.POW: 16,
    op.CONCAT: 48,
    op.CALL: 8,
    op.TAILCALL: 8,
    op.TFORLOOP: 8,
    op.CLOSURE: 24,
    op.VARARG: 8,
}


class ScriptTooComplexError(Exception):
    """The instrumented function would exceed a limit of Lua's bytecode format."""


def instrument_script(prototype: LuaPrototype, preemption: Preemption) -> None:
    """Count the work of a client's code, and guard each instruction that needs it."""
    _Rewriter(prototype, preemption, is_trusted=False).rewrite(is_main_chunk=True)


def instrument_library(prototype: LuaPrototype) -> None:
    """Count the work of the sandbox's own code, which guards its instructions itself."""
    _Rewriter(prototype, Preemption(), is_trusted=True).rewrite(is_main_chunk=True)


@final
class _Rewriter:
    def __init__(self, prototype: LuaPrototype, preemption: Preemption, is_trusted: bool) -> None:
        self._prototype = prototype
        self._preemption = preemption
        self._is_trusted = is_trusted
        self._scratch = prototype.register_count
        self._output: list[int] = []
        self._constant_indexes: dict[bytes | float, int] = {}

    def rewrite(self, is_main_chunk: bool) -> None:
        prototype, output = self._prototype, self._output
        prototype.register_count += _SCRATCH_REGISTER_COUNT
        if prototype.register_count > op.MAX_REGISTER_COUNT:
            raise ScriptTooComplexError("function or expression too complex")
        code = prototype.code
        data_indexes = self._find_data_indexes()
        loop_units, total_units = self._measure_blocks(data_indexes)
        self._emit_function_entry(total_units)
        # The index in `output` at which the code for each original instruction starts.
        new_indexes: list[int] = []
        # The index in `output` of each jump, and the original index of its target.
        jumps: list[tuple[int, int]] = []
        lines: list[int] = []
        for index, instruction in enumerate(code):
            self._preemption.add_work(2)
            new_indexes.append(len(output))
            if index in loop_units:
                self._emit_charge(loop_units[index])
            if index in data_indexes:
                output.append(instruction)
            else:
                if self._is_trusted:
                    output.append(instruction)
                else:
                    self._emit_guarded(index, is_main_chunk)
                if get_opcode(instruction) in _JUMP_OPCODES:
                    jumps.append((len(output) - 1, index + 1 + get_jump_offset(instruction)))
            lines += [prototype.lines[index]] * (len(output) - len(lines))
        new_indexes.append(len(output))
        for jump_index, target_index in jumps:
            self._set_jump_target(jump_index, new_indexes[target_index])
        prototype.code = output
        prototype.lines = lines
        prototype.variables = [
            (name, new_indexes[start_index] if start_index else 0, new_indexes[stop_index])
            for name, start_index, stop_index in prototype.variables
        ]
        for child in prototype.children:
            _Rewriter(child, self._preemption, self._is_trusted).rewrite(is_main_chunk=False)

    def _find_data_indexes(self) -> set[int]:
        """Return the indexes of the words that are operands of the instruction before them."""
        indexes: set[int] = set()
        for index, instruction in enumerate(self._prototype.code):
            if index in indexes:
                continue
            if get_opcode(instruction) == op.CLOSURE:
                upvalue_count = self._prototype.children[get_bx(instruction)].upvalue_count
                indexes.update(range(index + 1, index + 1 + upvalue_count))
            elif get_opcode(instruction) == op.SETLIST and get_c(instruction) == 0:
                indexes.add(index + 1)
        return indexes

    def _measure_blocks(self, data_indexes: set[int]) -> tuple[dict[int, int], int]:
        """Return the cost of each loop by its first index, and the cost of the whole function."""
        loop_units: dict[int, int] = {}
        cumulative_units = [0]
        for index, instruction in enumerate(self._prototype.code):
            self._preemption.add_work()
            opcode = op.MOVE if index in data_indexes else get_opcode(instruction)
            cumulative_units.append(cumulative_units[-1] + _UNITS_BY_OPCODE.get(opcode, 1))
            if opcode in _JUMP_OPCODES and get_jump_offset(instruction) < 0:
                start_index = index + 1 + get_jump_offset(instruction)
                loop_units[start_index] = cumulative_units[-1] - cumulative_units[start_index]
        return loop_units, cumulative_units[-1]

    def _emit_function_entry(self, units: int) -> None:
        max_constant_bytes = 0
        for constant in self._prototype.constants:
            if isinstance(constant, bytes):
                max_constant_bytes = max(max_constant_bytes, len(constant))
        self._emit_charge(units)
        if max_constant_bytes > MAX_SHORT_STRING_BYTES:
            self._emit_call(b"(enable_long_strings)", [])

    def _emit_charge(self, units: int) -> None:
        """Emit `fuel = fuel - units; if fuel < units then refuel() end`."""
        fuel, operand = self._scratch, self._add_constant(float(units + _BLOCK_UNITS))
        if operand < CONSTANT_BIT:
            operand += CONSTANT_BIT
        else:
            self._output.append(encode_abx(op.LOADK, fuel + 1, operand))
            operand = fuel + 1
        self._output += [
            encode_abx(op.GETGLOBAL, fuel, self._add_constant(b"(fuel)")),
            encode_abc(op.SUB, fuel, fuel, operand),
            encode_abx(op.SETGLOBAL, fuel, self._add_constant(b"(fuel)")),
            encode_abc(op.LT, 0, fuel, operand),
            encode_jump(op.JMP, 0, 2),
        ]
        self._emit_call(b"(refuel)", [])

    def _emit_guarded(self, index: int, is_main_chunk: bool) -> None:
        instruction = self._prototype.code[index]
        opcode = get_opcode(instruction)
        a, b, c = get_a(instruction), get_b(instruction), get_c(instruction)
        if opcode == op.CONCAT:
            self._emit_concatenation(instruction)
            return
        if opcode == op.POW and self._get_constant(b) == POWER_IDENTITY:
            self._emit_load(a, c)
            return
        if opcode in (op.MOD, op.POW):
            self._emit_call(b"(modulo)" if opcode == op.MOD else b"(power)", [b, c], 1)
            self._emit_load(a, self._scratch)
            return
        if op.ADD <= opcode < op.MOD:
            self._emit_string_charges([b, c])
        elif opcode == op.UNM:
            self._emit_string_charges([b])
        elif opcode == op.FORPREP:
            self._emit_string_charges([a, a + 1, a + 2])
        elif opcode in (op.LT, op.LE):
            # A comparison reads no more than the shorter operand.
            if not (self._is_short_constant(b) or self._is_short_constant(c)):
                self._emit_string_charges([b])
        elif opcode == op.SETTABLE and b < CONSTANT_BIT:
            self._emit_call(b"(check_store)", [b, c])
        elif opcode == op.SETGLOBAL:
            self._emit_call(b"(reject_write)", [])
            return
        elif opcode == op.VARARG and b == 0:
            self._emit_load_global(b"(charge_values)")
            self._output.append(encode_abc(op.VARARG, self._scratch + 1, 0, 0))
            self._output.append(encode_abc(op.CALL, self._scratch, 0, 1))
        elif opcode == op.TAILCALL and (is_main_chunk or self._is_library_call(index)):
            # A tail call would discard the frame whose line an error message reports.
            instruction = encode_abc(op.CALL, a, b, 0)
        self._output.append(instruction)

    def _emit_concatenation(self, instruction: int) -> None:
        registers = range(get_b(instruction), get_c(instruction) + 1)
        for register in registers:
            # The sign that C prints for NaN depends on the processor.
            self._output += [
                encode_abc(op.EQ, 1, register, register),
                encode_jump(op.JMP, 0, 1),
                encode_abx(op.LOADK, register, self._add_constant(b"nan")),
            ]
        jump_index = self._begin_long_string_block()
        total = self._scratch + 3
        self._output.append(encode_abx(op.LOADK, total, self._add_constant(0.0)))
        for register in registers:
            self._emit_call(b"(add_length)", [total, register], 1)
            self._emit_load(total, self._scratch)
        self._set_jump_target(jump_index, len(self._output))
        self._output.append(instruction)
        self._emit_call(b"(charge_string)", [get_a(instruction)])

    def _emit_string_charges(self, operands: list[int]) -> None:
        jump_index = self._begin_long_string_block()
        for operand in operands:
            if not self._is_short_constant(operand):
                self._emit_call(b"(charge_string)", [operand])
        self._set_jump_target(jump_index, len(self._output))

    def _begin_long_string_block(self) -> int:
        """Emit a jump that is taken until the script has a long string, and return its index."""
        self._emit_load_global(b"(has_long_strings)")
        self._output += [encode_abc(op.TEST, self._scratch, 0, 0), encode_jump(op.JMP, 0, 0)]
        return len(self._output) - 1

    def _emit_call(self, name: bytes, operands: list[int], result_count: int = 0) -> None:
        """Call the global `name`. Its result is left in the first scratch register."""
        self._emit_load_global(name)
        for offset, operand in enumerate(operands):
            self._emit_load(self._scratch + 1 + offset, operand)
        self._output.append(encode_abc(op.CALL, self._scratch, len(operands) + 1, result_count + 1))

    def _emit_load_global(self, name: bytes) -> None:
        self._output.append(encode_abx(op.GETGLOBAL, self._scratch, self._add_constant(name)))

    def _emit_load(self, register: int, operand: int) -> None:
        if operand < CONSTANT_BIT:
            self._output.append(encode_abc(op.MOVE, register, operand, 0))
        else:
            self._output.append(encode_abx(op.LOADK, register, operand - CONSTANT_BIT))

    def _set_jump_target(self, jump_index: int, target_index: int) -> None:
        offset, jump = target_index - jump_index - 1, self._output[jump_index]
        if abs(offset) > op.MAX_JUMP_OFFSET:
            raise ScriptTooComplexError("control structure too long")
        self._output[jump_index] = encode_jump(get_opcode(jump), get_a(jump), offset)

    def _is_library_call(self, index: int) -> bool:
        """Whether the call at `index` appears to be to a global or to a field of one."""
        code = self._prototype.code
        register = get_a(code[index])
        while index > 0:
            index -= 1
            self._preemption.add_work()
            if get_a(code[index]) == register and get_opcode(code[index]) != op.GETTABLE:
                return get_opcode(code[index]) == op.GETGLOBAL
            if get_opcode(code[index]) == op.TAILCALL:
                break
        return False

    def _get_constant(self, operand: int) -> op.LuaConstant:
        return (
            self._prototype.constants[operand - CONSTANT_BIT] if operand >= CONSTANT_BIT else None
        )

    def _is_short_constant(self, operand: int) -> bool:
        constant = self._get_constant(operand)
        if isinstance(constant, bytes):
            return len(constant) <= MAX_SHORT_STRING_BYTES
        return operand >= CONSTANT_BIT

    def _add_constant(self, constant: bytes | float) -> int:
        constants = self._prototype.constants
        index = self._constant_indexes.setdefault(constant, len(constants))
        if index > op.MAX_BX:
            raise ScriptTooComplexError("constant table overflow")
        if index == len(constants):
            constants.append(constant)
        return index
