"""A producer that runs during a fault, and assertions on finished `tidelog` commands."""

import threading
import time


class BackgroundProducer:
    """A context manager that appends numbered entries through `node`, for up to two minutes."""

    def __init__(self, node, key, depth=10):
        self.key = key
        self.ids = []
        self._client = node.connect_redis()
        self._pipeline_depth = depth
        self._error = None
        self._deadline = time.monotonic() + 120
        self._thread = threading.Thread(target=self._produce_entries, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.wait_for_progress()
        return self

    def __exit__(self, error_type, error, traceback):
        try:
            if error is None:
                self.wait_for_progress()
        finally:
            self._deadline = 0
            self._thread.join()
            self._client.close()
        if self._error and error is None:
            raise self._error

    def _produce_entries(self):
        try:
            while time.monotonic() < self._deadline:
                pipeline = self._client.pipeline(transaction=False)
                for index in range(len(self.ids), len(self.ids) + self._pipeline_depth):
                    pipeline.xadd(self.key, {"n": index})
                self.ids += pipeline.execute()
                time.sleep(0.005)
        except Exception as error:
            self._error = error

    def wait_for_progress(self):
        """Wait until entries that were sent after this call are acknowledged."""
        expected_count = len(self.ids) + 2 * self._pipeline_depth
        while len(self.ids) < expected_count:
            self._thread.join(0.01)
            if not self._thread.is_alive():
                raise self._error or AssertionError("the producer reached its time limit")

    def assert_stored_on(self, *nodes):
        """Assert that each node has exactly the acknowledged entries, in order."""
        expected = [(entry_id, {b"n": b"%d" % n}) for n, entry_id in enumerate(self.ids)]
        for node in nodes:
            with node.connect_redis() as client:
                assert client.xrange(self.key) == expected, node


def assert_success(result):
    """Assert that the finished command succeeded, and return its stdout."""
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_failure(result, status=1):
    """Assert that the command exited with `status` and no traceback. Return its stderr."""
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stderr
