"""Command transcripts with their expected replies, which can run without the oracle.

A file holds scenarios separated by blank lines, and each starts from empty databases. A line `>
COMMAND` is followed by its reply. `b>` is a second client on another node, and `3>` is a third that
uses RESP3. If the oracle is installed, it must return the same replies.
"""

from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.reply_normalization import normalize_reply
from tests.support.resp_client import RespClient, format_reply, split_command

TRANSCRIPTS = sorted((Path(__file__).parent / "transcripts").glob("*.txt"))


def replay_transcript(text, ports):
    """Return the transcript `text` with the replies that the servers at `ports` return."""
    scenarios = []
    for scenario in text.strip().split("\n\n"):
        with ExitStack() as stack:
            clients = {
                prompt: stack.enter_context(RespClient(port, 3 if prompt == "3>" else 2))
                for prompt, port in zip((">", "b>", "3>"), ports, strict=True)
            }
            clients[">"].call("FLUSHALL")
            lines = []
            for line in scenario.splitlines():
                prompt, _, command = line.partition(" ")
                if prompt in clients:
                    args = split_command(command)
                    lines += [
                        line,
                        format_reply(normalize_reply(args, clients[prompt].call(args))),
                    ]
                elif prompt == "#":
                    lines.append(line)
        scenarios.append("\n".join(lines))
    return "\n\n".join(scenarios) + "\n"


@pytest.mark.parametrize("path", TRANSCRIPTS, ids=lambda path: path.stem)
def test_transcript_replies_match(any_ports, path):
    assert replay_transcript(path.read_text(), any_ports) == path.read_text()
