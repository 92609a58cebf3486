"""The scripting state of one state machine."""

from typing import final

from tidelog_node.scripting.effects import ScriptEffects
from tidelog_node.scripting.engine import ScriptEngine
from tidelog_node.scripting.library_store import LibraryStore
from tidelog_node.scripting.script_store import ScriptStore
from tidelog_node.storage.overlay import Overlay


@final
class ScriptRegistry:
    """The stored scripts and libraries, and the engine that runs them."""

    def __init__(self, records: Overlay) -> None:
        self.engine = ScriptEngine(records.preemption)
        self.scripts = ScriptStore(records)
        self.libraries = LibraryStore(records)
        self.effects = ScriptEffects()
        self._entry_index = 0
        self._entry_script_count = 0
        self._entry_written_bytes = 0

    def add_written_bytes(self, entry_index: int, size_bytes: int) -> int:
        """Return what the scripts of log entry `entry_index` have written, with `size_bytes`."""
        self._select_entry(entry_index)
        self._entry_written_bytes += size_bytes
        return self._entry_written_bytes

    def allocate_script_index(self, entry_index: int) -> int:
        """Number the logged scripts of log entry `entry_index`, from 0."""
        self._select_entry(entry_index)
        self._entry_script_count += 1
        return self._entry_script_count - 1

    def _select_entry(self, entry_index: int) -> None:
        if self._entry_index != entry_index:
            self._entry_index = entry_index
            self._entry_script_count = self._entry_written_bytes = 0
