"""The bytes of stored rows, records and files, with checksums that find damage.

The oldest stored objects have no checksum.
"""

import zlib
from typing import Any, TypeVar

import msgspec
import zstandard
from msgspec.structs import force_setattr

from batchmill.protocol import BatchmillError, Row, StoredResult

# A committed record's last field: the MessagePack for the key "crc", and the start of four bytes.
_CRC_FIELD = b"\xa3crc\xc4\x04"
# Rows of format 1 have no `kind`, and the migration leaves the storage as it is.
_KINDS_IN_FORMAT_1 = {b'{"input":[': "embedding", b'{"documents":[': "rerank"}
_POOLING_STARTS = tuple(_KINDS_IN_FORMAT_1)
_CHANGED = "is cut short or has changed"

T = TypeVar("T")


class Damaged(BatchmillError):
    """A stored object is not as it was written. The message completes "the object ..."."""


def compress(data: bytes | bytearray, level: int = 3) -> bytes:
    return zstandard.ZstdCompressor(level, write_checksum=True).compress(data)


def decompress(packed: bytes, limit: int | None = None) -> bytes:
    """With a `limit`, it must say how large it is, and be no larger."""
    if limit is not None:
        try:
            if not 0 <= zstandard.frame_content_size(packed) <= limit:
                raise Damaged(f"is over {limit:,} bytes")
            return zstandard.ZstdDecompressor().decompress(packed, allow_extra_data=False)
        except zstandard.ZstdError:
            raise Damaged(_CHANGED) from None
    # As a stream, so that a damaged length in the header reserves no memory.
    stream = zstandard.ZstdDecompressor().decompressobj()
    try:
        data = stream.decompress(packed)
    except zstandard.ZstdError:
        raise Damaged(_CHANGED) from None
    if not stream.eof or stream.unused_data:
        raise Damaged(_CHANGED)
    return data


def has_checksum(packed: bytes) -> bool:
    return zstandard.get_frame_parameters(packed).has_checksum


def pack(items: list[Any]) -> bytes:
    return compress(msgspec.msgpack.encode(items))


def unpack(packed: bytes, kind: type[T]) -> T:
    return _decode(decompress(packed), kind)


def unpack_rows(packed: bytes) -> list[Row]:
    rows = unpack(packed, list[Row])
    for row in rows:
        if row.body.startswith(_POOLING_STARTS) and row.kind == "generation":
            force_setattr(row, "kind", _KINDS_IN_FORMAT_1[row.body[: row.body.index(b"[") + 1]])
    return rows


def pack_record(record: StoredResult) -> bytes:
    """One record as it is committed: a map, whose first byte counts its fields, with one more."""
    fields = msgspec.msgpack.encode(record)
    checked = b"%c%b%b" % (fields[0] + 1, fields[1:], _CRC_FIELD)
    return checked + zlib.crc32(checked).to_bytes(4)


def pack_committed(committed: list[bytes]) -> bytes:
    """What `pack` gives for these records, without decoding them."""
    added = len(_CRC_FIELD) + 4
    return pack([msgspec.Raw(b"%c%b" % (each[0] - 1, each[1:-added])) for each in committed])


def unpack_record(committed: bytes) -> StoredResult:
    checked, crc = committed[:-4], int.from_bytes(committed[-4:])
    if checked.endswith(_CRC_FIELD) and zlib.crc32(checked) != crc:
        raise Damaged(_CHANGED)
    return _decode(committed, StoredResult)


def _decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        raise Damaged(_CHANGED) from None
