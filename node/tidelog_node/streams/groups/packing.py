"""Field encodings for group records. Integers are unsigned LEB128 varints."""

from librt.strings import BytesWriter
from mypy_extensions import i64, u64

from tidelog_node.protocol.entry_id import MAX_ID_PART, create_id


def write_varint(writer: BytesWriter, value: int) -> None:
    remaining_bits = u64(value)
    while remaining_bits >= 128:
        writer.append(int(remaining_bits & 127 | 128))
        remaining_bits >>= 7
    writer.append(int(remaining_bits))


def write_id(writer: BytesWriter, entry_id: int) -> None:
    write_varint(writer, entry_id >> 64)
    write_varint(writer, entry_id & MAX_ID_PART)


def write_bytes(writer: BytesWriter, data: bytes) -> None:
    write_varint(writer, len(data))
    writer.write(data)


class RecordReader:
    """A cursor that decodes the fields of one record in order."""

    def __init__(self, record: bytes) -> None:
        self._record = record
        self._offset: i64 = 0

    def has_more(self) -> bool:
        return self._offset < len(self._record)

    def read_varint(self) -> int:
        value: u64 = 0
        shift: u64 = 0
        while True:
            byte = u64(self._record[self._offset])
            self._offset += 1
            value |= (byte & 127) << shift
            if byte < 128:
                return int(value)
            shift += 7

    def skip_varints(self, count: i64) -> None:
        while count:
            if self._record[self._offset] < 128:
                count -= 1
            self._offset += 1

    def read_id(self) -> int:
        ms = self.read_varint()
        return create_id(ms, self.read_varint())

    def read_bytes(self) -> bytes:
        size_bytes = self.read_varint()
        self._offset += size_bytes
        return self._record[self._offset - size_bytes : self._offset]
