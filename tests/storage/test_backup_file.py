"""The backup reader detects all corruption and truncation."""

import io

import pytest

from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.storage.backup_file import MAGIC, BackupDescription, BackupEncoder, BackupReader

DESCRIPTION = BackupDescription("c0ffee", index=7, taken_at_ms=1000)
CHUNKS = [b"first", b"second", b"first"]


def encode_parts():
    encoder = BackupEncoder()
    return [
        encoder.encode_header(DESCRIPTION),
        *map(encoder.encode_frame, CHUNKS),
        encoder.encode_frame(b""),
    ]


def read_backup(content):
    reader = BackupReader(io.BytesIO(content), "the file")
    return reader.description, list(reader.read_chunks())


BACKUP_CONTENT = b"".join(encode_parts())


def test_backup_round_trips():
    assert read_backup(BACKUP_CONTENT) == (DESCRIPTION, CHUNKS)


def test_backup_reader_detects_every_flipped_bit():
    for bit in range(8 * len(BACKUP_CONTENT)):
        content = bytearray(BACKUP_CONTENT)
        content[bit // 8] ^= 1 << bit % 8
        with pytest.raises((CorruptionError, StartError), match="the file"):
            read_backup(content)


def test_backup_reader_detects_every_truncation():
    for length in range(len(MAGIC), len(BACKUP_CONTENT)):
        with pytest.raises(CorruptionError, match=f"cut short at byte {length}"):
            read_backup(BACKUP_CONTENT[:length])


@pytest.mark.parametrize("order", [(0, 2, 3, 4), (0, 2, 1, 3, 4), (0, 1, 2, 4), (0, 1, 2, 3, 4, 4)])
def test_backup_reader_detects_missing_reordered_and_duplicated_frames(order):
    with pytest.raises(CorruptionError):
        read_backup(b"".join(encode_parts()[index] for index in order))


def test_backup_reader_reports_unsupported_version():
    with pytest.raises(StartError, match="format version 3"):
        read_backup(MAGIC + b"\x03" + BACKUP_CONTENT[len(MAGIC) + 1 :])
