"""The argument reader."""

import pytest

from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments
from tidelog_node.protocol.replies import CommandError


def test_accept_option_ignores_case_and_requires_its_values():
    args = Arguments([b"scan", b"cOuNt", b"5", b"COUNT"], 1)
    assert not args.accept_option(b"MATCH", 1)
    assert args.accept_option(b"COUNT", 1)
    assert args.read_int() == 5
    assert not args.accept_option(b"COUNT", 1)
    assert args.read_remaining() == [b"COUNT"]
    assert not args.accept_option(b"COUNT")


def test_read_bytes_past_the_end_raises_syntax_error():
    with pytest.raises(CommandError) as raised:
        Arguments([b"get"], 1).read_bytes()
    assert raised.value.text == SYNTAX_ERROR


@pytest.mark.parametrize("count", [3, 2**63 - 1])
def test_read_list_raises_given_error_if_too_few_arguments_remain(count):
    with pytest.raises(CommandError, match="too few"):
        Arguments([b"a", b"b"]).read_list(count, b"ERR too few")


def test_read_id_reports_work():
    preemption = Preemption()
    args = Arguments([b"1-1"] * 100, preemption=preemption)
    while args.has_more():
        args.read_id()
    assert preemption.work_units == 100
