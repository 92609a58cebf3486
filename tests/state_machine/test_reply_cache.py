"""How the reply cache stores structured results."""

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_id import EntryIdReply, create_id
from tidelog_node.protocol.replies import StructuredEntriesReply
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.reply_cache import ReplyCacheWriter
from tidelog_node.versions import MAX_CLUSTER_VERSION


class ClaimResult(StructuredEntriesReply):
    def to_generic(self):
        return [EntryIdReply(create_id(7, 1)), self.entries]


def encode_record(reply):
    writer = ReplyCacheWriter(Preemption(), MAX_CLUSTER_VERSION)
    writer.add_reply(reply)
    return writer.encode()


def test_add_reply_stores_generic_form_and_leaves_entries_readable(tmp_path):
    with LocalMachine(tmp_path / "state") as machine:
        machine("XADD s 1-1 f v")
        request = parse_request(0, build_args("XRANGE s - +"))
        result = ClaimResult(machine.submit(request))
        assert encode_record(result) == encode_record([b"7-1", machine.submit(request)])
        assert to_plain(result) == ["7-1", [["1-1", ["f", "v"]]]]
