"""Commands with long ID lists report work while they are parsed, so that they can be suspended."""

import pytest

from tests.support.machine import build_args
from tidelog.v1 import entries_pb2, groups_pb2
from tidelog_node.frontends.grpc import requests
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_id import create_id, pack_id
from tidelog_node.state_machine.command_table import parse_request

ID_COUNT = 20_500
IDS = [b"%d-1" % ms for ms in range(ID_COUNT)]


def count_suspension_points(function):
    checks = []
    preemption = Preemption()
    preemption.set_check(lambda: checks.append(None), 1000)
    return function(preemption), len(checks)


@pytest.mark.parametrize(
    "prefix", ["XACK s g", f"XNACK s g FAIL IDS {ID_COUNT}", "XCLAIM s g c 0", "XUNSCHEDULE s"]
)
def test_parser_reports_work_for_each_id(prefix):
    args = build_args(prefix) + IDS
    _, check_count = count_suspension_points(lambda preemption: parse_request(0, args, preemption))
    assert check_count >= 20


def test_xack_reports_work_for_packed_ranges():
    request = parse_request(0, build_args("XACK s g") + IDS)
    decoded, check_count = count_suspension_points(
        lambda preemption: request.spec.create_request(0, request.args, preemption)
    )
    assert [(ids.first_id, ids.last_id) for ids in decoded.id_ranges] == [
        (ids.first_id, ids.last_id) for ids in request.id_ranges
    ]
    assert check_count >= 20


@pytest.mark.parametrize("is_packed", [False, True])
def test_encode_ack_reports_work_for_each_id(is_packed):
    request = groups_pb2.AckRequest(stream=b"s", group=b"g")
    if is_packed:
        request.packed_ids = b"".join(pack_id(create_id(ms, 1)) for ms in range(ID_COUNT))
    else:
        request.ids.extend(entries_pb2.EntryId(ms=ms, seq=1) for ms in range(ID_COUNT))
    args, check_count = count_suspension_points(
        lambda preemption: requests.encode_ack(request, preemption)
    )
    assert args == [b"XACK", b"s", b"g", *IDS]
    assert check_count >= 20
