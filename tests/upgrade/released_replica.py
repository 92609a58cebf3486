"""A client for programs/replica.py, which runs a state machine of the released build."""

import pickle
from contextlib import contextmanager

from tests.support.machine import ErrorText


class _ReplyUnpickler(pickle.Unpickler):
    """Maps the released build's class for error replies to the current one."""

    def find_class(self, module, name):
        if (module, name) == ("tests.support.machine", "Error"):
            return ErrorText
        return super().find_class(module, name)


def _convert_to_plain_lists(value):
    """Replace subclasses of list, which the released build could not import."""
    return [*map(_convert_to_plain_lists, value)] if isinstance(value, list) else value


class ReleasedReplica:
    def __init__(self, process):
        self._process = process

    def call(self, method_name, *args):
        """Call a method of the program's `Replica`, and return its result."""
        pickle.dump((method_name, _convert_to_plain_lists([*args])), self._process.stdin)
        self._process.stdin.flush()
        return _ReplyUnpickler(self._process.stdout).load()


@contextmanager
def start_released_replica(released, directory):
    with released.start_program("replica.py", directory) as process:
        yield ReleasedReplica(process)
