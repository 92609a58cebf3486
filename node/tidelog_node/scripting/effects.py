"""The writes that the scripts of a log entry made, which spare another replica from running Lua.

They are not part of the log. A replica that lacks them runs the scripts, with the same result.
"""

from typing import Final, TypeAlias, final

from msgspec import msgpack

from tidelog_node.limits import MIB

# The database and the arguments of a write command.
WriteCall: TypeAlias = tuple[int, list[bytes]]
# What a script counted towards the limits on writes and on replies, and its writes in order.
ScriptEffect: TypeAlias = tuple[int, int, list[WriteCall]]

# Recording ends before the script with which an entry's scripts have written more than this.
MAX_RECORDED_WRITTEN_BYTES: Final = 4 * MIB
_ENCODER: Final = msgpack.Encoder()
_DECODER: Final = msgpack.Decoder(list[ScriptEffect])


@final
class ScriptEffects:
    """The effects of the leading scripts of one log entry: received, or being recorded."""

    def __init__(self) -> None:
        self._entry_index = 0
        self._is_recording = False
        self._effects: list[ScriptEffect] = []

    def begin_entry(self, entry_index: int, encoded_effects: bytes, should_record: bool) -> None:
        self._entry_index = entry_index
        self._is_recording = should_record and not encoded_effects
        if encoded_effects:
            self._effects = _DECODER.decode(encoded_effects)

    def end_entry(self) -> bytes:
        """Return the encoded effects that were recorded, or b"" if there are none."""
        was_recording, self._is_recording = self._is_recording, False
        if not self._effects:
            return b""
        effects, self._effects = self._effects, []
        return _ENCODER.encode(effects) if was_recording else b""

    def find_effect(self, entry_index: int, script_index: int) -> ScriptEffect | None:
        if entry_index != self._entry_index or script_index >= len(self._effects):
            return None
        return self._effects[script_index]

    def should_record(self, entry_index: int, script_index: int) -> bool:
        """Return True if recording is on, and no earlier script of the entry was left out."""
        is_next = entry_index == self._entry_index and script_index == len(self._effects)
        return self._is_recording and is_next

    def add_effect(self, effect: ScriptEffect) -> None:
        self._effects.append(effect)
