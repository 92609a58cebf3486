"""The successive states of one model, and the position of each reply among them.

Searching for an order of the writes takes exponential time, but checking a given one is cheap,
and any order that passes is a proof. The checker supplies the order. This module asserts:

- A write's reply is the model's. It never ran if the client was told so.
- A read's reply is the model's at some position. So is that of a no-op that was not logged.
- Each operation's position is no earlier than that of any that was answered before it was sent,
  or that went before it on its connection.
"""

from tests.simulation.model import Model
from tidelog_node.versions import VERSION_1


class History:
    """Covers all keys of a cluster without shards, or else the keys of one slot."""

    def __init__(self, has_dead_letters, name=""):
        self.name = name
        self.model = Model(has_dead_letters)
        self.cluster_version = VERSION_1
        self.states = [self.model.copy()]
        # The latest position that any answered operation has.
        self._min_position = 0

    @property
    def position(self):
        return len(self.states) - 1

    def record_state(self):
        self.states.append(self.model.copy())

    def record_request(self, operation):
        operation.min_position = self._min_position

    def record_execution(self, operation, result):
        """Give `operation` the position of the next state that is recorded."""
        assert not operation.is_linearized, f"{operation.text} ran after it was answered"
        operation.executions.append((len(self.states), result))
        check_executions(operation)

    def linearize_operation(self, operation, min_position):
        """Check the reply of `operation`, and return its position."""
        if operation.request.may_be_no_op and operation.reply is None and not operation.executions:
            position = self._linearize_no_op(operation, min_position)
        elif operation.request.is_write:
            position = self._linearize_write(operation, min_position)
        else:
            position = self._linearize_read(operation, min_position)
        operation.is_linearized = True
        self._min_position = max(self._min_position, position)
        return position

    def _linearize_write(self, operation, min_position):
        assert operation.executions, f"{operation.text} was acknowledged, but is not committed"
        position, result = operation.executions[-1]
        assert result == operation.reply, f"{operation.text} gave {operation.reply}, not {result}"
        assert position > min_position, f"{operation.text} ran before something that preceded it"
        return position

    def _linearize_no_op(self, operation, min_position):
        for position in range(min_position, len(self.states)):
            if operation.run_on(self.states[position].copy()) is None:
                return position
        raise AssertionError(f"{operation.text} was not logged, though it had an effect")

    def _linearize_read(self, operation, min_position):
        for position in range(min_position, len(self.states)):
            if operation.run_on(self.states[position]) == operation.reply:
                return position
        raise AssertionError(
            f"a stale or wrong read: {operation.text} gave {operation.reply}, "
            f"and the latest state gives {operation.run_on(self.model)}"
        )


def check_executions(operation):
    assert not (operation.reply == "NOQUORUM" and operation.executions), (
        f"{operation.text} took effect, though its client was told that it had not"
    )
