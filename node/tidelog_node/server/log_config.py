"""Configures logging: one line per event on standard error, as text or as JSON."""

import logging
import os
import queue
import select
import threading
from contextlib import suppress
from typing import Final

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from tidelog_node.text import escape_unprintable

STDERR_DESCRIPTOR: Final = 2

_MAX_QUEUED_LINES: Final = 2000
_FLUSH_TIMEOUT_SECONDS: Final = 1.0


class _BackgroundHandler(logging.Handler):
    """Writes on a thread, so that a blocked, closed or full standard error loses only log lines."""

    def __init__(self) -> None:
        super().__init__()
        # An event in the queue is set once the lines before it are written.
        self._lines: queue.SimpleQueue[str | threading.Event] = queue.SimpleQueue()
        self._dropped_count = 0
        threading.Thread(target=self._write_lines, name="stderr", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MAX_QUEUED_LINES:
            self._dropped_count += 1
            return
        if dropped_count := self._dropped_count:
            self._dropped_count = 0
            structlog.get_logger().warning("dropped log lines", count=dropped_count)
        try:
            self._lines.put(self.format(record) + "\n")
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        written = threading.Event()
        self._lines.put(written)
        written.wait(_FLUSH_TIMEOUT_SECONDS)

    def _write_lines(self) -> None:
        while True:
            line = self._lines.get()
            if isinstance(line, threading.Event):
                line.set()
                continue
            data = line.encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    # The parent process may have made the descriptor non-blocking.
                    select.select([], [STDERR_DESCRIPTOR], [])
                    data = data[os.write(STDERR_DESCRIPTOR, data) :]


def flush_log() -> None:
    """Wait briefly for queued lines to be written. Call this before `os._exit`."""
    for handler in logging.getLogger().handlers:
        handler.flush()


def _open_standard_descriptors() -> None:
    """Fill descriptors 0 to 2 if closed. Otherwise log lines could be written into a data file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STDERR_DESCRIPTOR:
        pass
    os.close(descriptor)


def configure_logging(node_id: int, as_json: bool, level: str) -> None:
    """Configure structlog, and route the standard library's logging through the same handler."""
    _open_standard_descriptors()

    def add_node_id(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
        return {"node": node_id, **event}

    processors: list[Processor] = [
        add_node_id,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[
            structlog.stdlib.filter_by_level,
            *processors,
            structlog.stdlib.ProcessorFormatter.wrap_for_formatter,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.DEBUG),
        logger_factory=lambda *_: logging.getLogger("tidelog"),
        cache_logger_on_first_use=True,
    )
    handler = _BackgroundHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=processors,
            processor=structlog.processors.JSONRenderer(default=str) if as_json else _render_text,
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    set_log_level(level)


def set_log_level(level: str) -> None:
    logging.getLogger("tidelog").setLevel(level.upper())


def _render_text(logger: WrappedLogger, method: str, event: EventDict) -> str:
    return format_event(event)


def format_event(event: EventDict) -> str:
    """Return `event` as one human-readable line, followed by its traceback if it has one."""
    fields = dict(event)
    time, level, node, message = (fields.pop(key) for key in ("time", "level", "node", "event"))
    traceback = fields.pop("exception", "")
    parts = [f"{time[:23]}Z {level:<7} node {node}: {message}"]
    parts += [f"{key}={_quote_value(str(value))}" for key, value in fields.items()]
    return "\n    ".join(map(escape_unprintable, [" ".join(parts), *traceback.splitlines()]))


def _quote_value(value: str) -> str:
    return f'"{value}"' if " " in value or not value else value
