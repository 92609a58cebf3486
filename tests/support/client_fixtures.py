"""Fixtures for the Python client on the shared cluster, with a unique key for each test."""

import uuid

import pytest

import tidelog


@pytest.fixture
def key():
    return f"rpc-{uuid.uuid4().hex}"


@pytest.fixture
def client(shared_cluster):
    with tidelog.connect(shared_cluster.nodes[0].grpc_address) as client:
        yield client


@pytest.fixture
def stream(client, key):
    return client.stream(key)
