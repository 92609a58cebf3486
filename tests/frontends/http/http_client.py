"""HTTP requests to a test node."""

import json
from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

PASSWORD = "open sésame"
DEFAULT_CREDENTIALS = ("default", PASSWORD)
# The node repeats a scan, and the dashboard a key search, after about 20 times its duration.
REFRESH_TIMEOUT_SECONDS = 90


def build_auth_header(credentials):
    return {"Authorization": "Basic " + b64encode(":".join(credentials).encode()).decode()}


def send_request(node, path, credentials=DEFAULT_CREDENTIALS, method="GET", **headers):
    """Return the response, with its body in the attribute `text`."""
    with closing(HTTPConnection(node.host, node.http_port, timeout=30)) as connection:
        connection.request(
            method, path, headers=headers | (build_auth_header(credentials) if credentials else {})
        )
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def fetch_json(node, path, credentials=DEFAULT_CREDENTIALS):
    response = send_request(node, f"/api/{path}", credentials)
    assert response.status == 200, response.text
    return json.loads(response.text)


class MetricsScrape:
    """One scrape of `/metrics`, parsed by the Prometheus client library."""

    def __init__(self, node, credentials=DEFAULT_CREDENTIALS):
        response = send_request(node, "/metrics", credentials)
        assert response.status == 200, response.text
        families = text_string_to_metric_families(response.text)
        self.samples = [sample for family in families for sample in family.samples]

    def get_series(self, name):
        return [sample for sample in self.samples if sample.name == f"tidelog_{name}"]

    def get_value(self, name, **labels):
        """Return the value of one series, or None if it does not exist."""
        values = [sample.value for sample in self.get_series(name) if sample.labels == labels]
        assert len(values) <= 1
        return values[0] if values else None
