"""Asserts a limit on the growth of a node's resident memory during a block of code."""

import threading
from contextlib import contextmanager

import psutil

from tidelog_node.limits import MIB


@contextmanager
def assert_memory_growth_below(node, max_bytes):
    process, finished = psutil.Process(node.process.pid), threading.Event()
    samples = [process.memory_info().rss]

    def sample_memory():
        while not finished.wait(0.005):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        yield
    finally:
        finished.set()
        sampler.join()
    growth_bytes = max(samples) - samples[0]
    print(f"memory grew by {growth_bytes // MIB} MiB")
    assert growth_bytes < max_bytes
