"""Reads and writes Lua 5.1 bytecode, as `string.dump` produces it on a 64-bit machine."""

import struct
from typing import Final, TypeAlias, final

LuaConstant: TypeAlias = bytes | float | bool | None

# Version 5.1, little-endian, and the sizes of int, size_t, an instruction and a number.
_HEADER: Final = b"\x1bLua\x51\x00\x01\x04\x08\x04\x08\x00"
_NIL_TAG: Final = 0
_BOOLEAN_TAG: Final = 1
_NUMBER_TAG: Final = 3
_STRING_TAG: Final = 4

MOVE: Final = 0
LOADK: Final = 1
GETGLOBAL: Final = 5
GETTABLE: Final = 6
SETGLOBAL: Final = 7
SETTABLE: Final = 9
NEWTABLE: Final = 10
ADD: Final = 12
SUB: Final = 13
MOD: Final = 16
POW: Final = 17
UNM: Final = 18
CONCAT: Final = 21
JMP: Final = 22
EQ: Final = 23
LT: Final = 24
LE: Final = 25
TEST: Final = 26
CALL: Final = 28
TAILCALL: Final = 29
FORLOOP: Final = 31
FORPREP: Final = 32
TFORLOOP: Final = 33
SETLIST: Final = 34
CLOSURE: Final = 36
VARARG: Final = 37

# An operand B or C with this bit is the index of a constant, and otherwise of a register.
CONSTANT_BIT: Final = 256
MAX_REGISTER_COUNT: Final = 250
MAX_BX: Final = (1 << 18) - 1
MAX_JUMP_OFFSET: Final = MAX_BX >> 1


def encode_abc(opcode: int, a: int, b: int, c: int) -> int:
    return opcode | a << 6 | c << 14 | b << 23


def encode_abx(opcode: int, a: int, bx: int) -> int:
    return opcode | a << 6 | bx << 14


def encode_jump(opcode: int, a: int, offset: int) -> int:
    return encode_abx(opcode, a, offset + MAX_JUMP_OFFSET)


def get_opcode(instruction: int) -> int:
    return instruction & 63


def get_a(instruction: int) -> int:
    return instruction >> 6 & 255


def get_b(instruction: int) -> int:
    return instruction >> 23


def get_c(instruction: int) -> int:
    return instruction >> 14 & 511


def get_bx(instruction: int) -> int:
    return instruction >> 14


def get_jump_offset(instruction: int) -> int:
    return get_bx(instruction) - MAX_JUMP_OFFSET


@final
class LuaPrototype:
    """One compiled function, with its nested functions and its debug information."""

    def __init__(self, reader: "_ChunkReader") -> None:
        self.source_name = reader.read_string()
        self.line_range = reader.read_bytes(8)
        counts = reader.read_bytes(4)
        self.upvalue_count = counts[0]
        # The number of parameters, and the vararg flags.
        self.signature = counts[1:3]
        self.register_count = counts[3]
        self.code = reader.read_integers()
        self.constants = [reader.read_constant() for _ in range(reader.read_integer())]
        self.children = [LuaPrototype(reader) for _ in range(reader.read_integer())]
        # The source line of each instruction.
        self.lines = reader.read_integers()
        # Each local variable's name, and the range of instructions in which it is live.
        self.variables = [
            (reader.read_string(), reader.read_integer(), reader.read_integer())
            for _ in range(reader.read_integer())
        ]
        self.upvalue_names = [reader.read_string() for _ in range(reader.read_integer())]


def decode_chunk(data: bytes) -> LuaPrototype:
    if not data.startswith(_HEADER):
        raise ValueError(f"unsupported Lua bytecode header {data[: len(_HEADER)].hex()}")
    return LuaPrototype(_ChunkReader(data))


def encode_chunk(prototype: LuaPrototype) -> bytes:
    parts = [_HEADER]
    _write_prototype(prototype, parts)
    return b"".join(parts)


@final
class _ChunkReader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = len(_HEADER)

    def read_bytes(self, size_bytes: int) -> bytes:
        self._offset += size_bytes
        return self._data[self._offset - size_bytes : self._offset]

    def read_integer(self, size_bytes: int = 4) -> int:
        return int.from_bytes(self.read_bytes(size_bytes), "little")

    def read_integers(self) -> list[int]:
        count = self.read_integer()
        return list(struct.unpack(f"<{count}I", self.read_bytes(4 * count)))

    def read_string(self) -> bytes:
        """The result includes the terminating zero byte. It is empty for an absent string."""
        return self.read_bytes(self.read_integer(8))

    def read_constant(self) -> LuaConstant:
        tag = self.read_integer(1)
        if tag == _STRING_TAG:
            return self.read_string()[:-1]
        if tag == _NUMBER_TAG:
            return float(struct.unpack("<d", self.read_bytes(8))[0])
        return self.read_integer(1) == 1 if tag == _BOOLEAN_TAG else None


def _write_prototype(prototype: LuaPrototype, parts: list[bytes]) -> None:
    parts += [_encode_string(prototype.source_name), prototype.line_range]
    parts += [bytes([prototype.upvalue_count]), prototype.signature]
    parts += [bytes([prototype.register_count]), _encode_integers(prototype.code)]
    parts.append(struct.pack("<I", len(prototype.constants)))
    parts += [_encode_constant(constant) for constant in prototype.constants]
    parts.append(struct.pack("<I", len(prototype.children)))
    for child in prototype.children:
        _write_prototype(child, parts)
    parts += [_encode_integers(prototype.lines), struct.pack("<I", len(prototype.variables))]
    for name, start_index, stop_index in prototype.variables:
        parts += [_encode_string(name), struct.pack("<II", start_index, stop_index)]
    parts.append(struct.pack("<I", len(prototype.upvalue_names)))
    parts += [_encode_string(name) for name in prototype.upvalue_names]


def _encode_integers(integers: list[int]) -> bytes:
    return struct.pack(f"<I{len(integers)}I", len(integers), *integers)


def _encode_string(text: bytes) -> bytes:
    return struct.pack("<Q", len(text)) + text


def _encode_constant(constant: LuaConstant) -> bytes:
    if constant is None:
        return bytes([_NIL_TAG])
    if isinstance(constant, bytes):
        return bytes([_STRING_TAG]) + _encode_string(constant + b"\0")
    if isinstance(constant, bool):
        return bytes([_BOOLEAN_TAG, int(constant)])
    return struct.pack("<Bd", _NUMBER_TAG, constant)
