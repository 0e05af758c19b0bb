import msgspec
import pytest

from batchmill.protocol.errors import Refusal
from batchmill.protocol.stored import Row, StoredResult, record_for
from batchmill.store.packed import Damaged, pack, pack_record, unpack, unpack_record
from tests.support.damage import flipped, without_checksum

RECORDS = [record_for(Row(n, n + 1, f"r{n}", b"{}"), Refusal(f"no {n}"), 1) for n in range(3)]
KINDS = {
    "parcel": (pack(RECORDS), lambda data: unpack(data, list[StoredResult])),
    "committed": (pack_record(RECORDS[0]), unpack_record),
}


@pytest.mark.parametrize("kind", KINDS)
def test_no_flipped_bit_or_cut_decodes_to_other_records(kind):
    data, read = KINDS[kind]
    changed = [flipped(data, bit) for bit in range(8 * len(data))]
    found = 0
    for each in [*changed, *(data[:end] for end in range(len(data))), data + b"\0"]:
        try:
            assert read(each) == read(data)
        except Damaged:
            found += 1
    assert found > 0.95 * 9 * len(data)


def test_what_has_no_checksum_is_read():
    assert unpack(without_checksum(pack(RECORDS), None), list[StoredResult]) == RECORDS
    assert unpack_record(msgspec.msgpack.encode(RECORDS[0])) == RECORDS[0]
