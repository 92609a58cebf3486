"""The alert rules and the Grafana dashboard, checked by promtool."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
ALERTS_PATH = ROOT / "deploy/prometheus/alerts.yml"
RULES = yaml.safe_load(ALERTS_PATH.read_text())["groups"][0]["rules"]
PANELS = json.loads((ROOT / "deploy/grafana/tidelog.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]

HEALTHY_VALUES = {
    "up": "1x70",
    "tidelog_ready": "1x70",
    'tidelog_replica_up{node="3"}': "1x70",
    "tidelog_elections_total": "3x70",
    "tidelog_differing_replicas": "0x70",
    "tidelog_disk_full": "0x70",
    "tidelog_disk_free_bytes": "5000000000x70",
    "tidelog_archive_lag_seconds": "5x70",
    "tidelog_archive_gaps": "1x70",
    "tidelog_certificate_expiry_timestamp_seconds": "9000000x70",
    "tidelog_failed_logins_total": "0+1x70",
    'tidelog_shard_move_stuck{shard="1"}': "0x70",
    'tidelog_group_oldest_pending_age_seconds{stream="s",group="g"}': "30x70",
    'tidelog_group_lag{stream="s",group="g"}': "900-10x70",
    "tidelog_dead_letters_total": "7x70",
}
# The values of one metric on nodes 1 and 2, a minute apart, and the alerts after an hour.
FAULTS = [
    ("up", ["0x70", "1x70"], {"NodeDown"}),
    ("tidelog_ready", ["0x70", "1x70"], {"NodeNotReady"}),
    ("tidelog_ready", ["0x70", "0x70"], {"NodeNotReady", "NoQuorum"}),
    ("tidelog_replica_up", ["0x70", "0x70"], {"MemberUnreachable"}),
    ("tidelog_elections_total", ["0+1x70", "0+1x70"], {"FrequentElections"}),
    ("tidelog_differing_replicas", ["1x70", "1x70"], {"ReplicasDiffer"}),
    ("tidelog_disk_full", ["1x70", "1x70"], {"DiskFull"}),
    ("tidelog_disk_free_bytes", ["1000x70", "5000000000x70"], {"DiskLow"}),
    ("tidelog_archive_lag_seconds", ["0+60x70", "0+60x70"], {"ArchiveBehind"}),
    ("tidelog_archive_gaps", ["0x30 1x40", "0x30 1x40"], {"ArchiveGap"}),
    ("tidelog_certificate_expiry", ["90000x70", "9000000x70"], {"CertificateExpiring"}),
    ("tidelog_failed_logins_total", ["0+50x70", "0x70"], {"FailedLogins"}),
    ("tidelog_shard_move_stuck", ["1x70", "1x70"], {"MoveStuck"}),
    ("tidelog_group_oldest", ["0+60x70", "0+60x70"], {"ConsumerStuck"}),
    ("tidelog_group_lag", ["0+5x70", "0+5x70"], {"LagGrowing"}),
    ("tidelog_dead_letters_total", ["0+1x70", "0+1x70"], {"DeadLetters"}),
]


def run_promtool(*args):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    result = subprocess.run(["promtool", *args], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build_case(values_by_series, expected_alerts):
    input_series = []
    for series, values_by_node in values_by_series.items():
        name, _, labels = series.removesuffix("}").partition("{")
        for node_id, values in enumerate(values_by_node, 1):
            selector = f'{name}{{job="tidelog",instance="node{node_id}",{labels}}}'
            input_series.append({"series": selector, "values": values})
    samples = [{"labels": f'{{alertname="Tidelog{name}"}}', "value": 1} for name in expected_alerts]
    query = 'group by (alertname) (ALERTS{alertstate="firing"})'
    expectation = {"expr": query, "eval_time": "1h", "exp_samples": samples}
    return {"interval": "1m", "input_series": input_series, "promql_expr_test": [expectation]}


def test_each_fault_fires_exactly_its_alerts(tmp_path):
    healthy = {series: [values] * 2 for series, values in HEALTHY_VALUES.items()}
    cases = [
        build_case(healthy, set()),
        # With every node down, or no target at all, no metric of a node exists.
        build_case({"up": ["0x70", "0x70"]}, {"Down", "NodeDown"}),
        build_case({}, {"Down"}),
    ]
    for prefix, values_by_node, alerts in FAULTS:
        [series] = [series for series in healthy if series.startswith(prefix)]
        cases.append(build_case(healthy | {series: values_by_node}, alerts))
    tested_names = {"Down"}.union(*(alerts for _, _, alerts in FAULTS))
    assert tested_names == {rule["alert"].removeprefix("Tidelog") for rule in RULES}
    path = tmp_path / "tests.yml"
    path.write_text(yaml.safe_dump({"rule_files": [str(ALERTS_PATH)], "tests": cases}))
    run_promtool("test", "rules", path)


def test_dashboard_queries_are_valid(tmp_path):
    rules = [
        {"record": f"query{index}", "expr": query.replace("$__rate_interval", "1m")}
        for index, query in enumerate(QUERIES)
    ]
    path = tmp_path / "rules.yml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    run_promtool("check", "rules", path)


def list_used_metrics():
    """`test_helm.py` checks that a running node has them all."""
    text = " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])
    return set(re.findall(r"\b(?:tidelog|process)_\w+", text))
