"""What stands in for rows and results whose stored objects are damaged.

Each row's place and id are kept a second time, apart from the rows, so that an error can name it.
"""

from batchmill.protocol import Row, RowError, StoredResult, place
from batchmill.store.connection import Connection
from batchmill.store.packed import Damaged, unpack
from batchmill.store.storage import ObjectStore

ROW_DAMAGED, RESULT_DAMAGED = "row_damaged", "result_damaged"
PARCELS_PER_IDS = 64  # in one object of ids; this is part of the stored format
MAX_ID_CHARACTERS = 1024
UNKNOWN = -1  # the index of a row whose id is lost too; a stream finds it by elimination


def id_of(row: Row | StoredResult) -> Row:
    """A row with only its place and its id."""
    return Row(row.index, row.line, row.custom_id[:MAX_ID_CHARACTERS], b"", file=row.file)


async def read_ids(connection: Connection, batch: str, parcel: int) -> list[Row]:
    """Empty for a batch from a release that kept none. Raises `Damaged`."""
    group, within = divmod(parcel, PARCELS_PER_IDS)
    if not (reply := await connection.run("ids", batch=batch, group=group)):
        return []
    storage, held = reply
    return unpack(await ObjectStore(storage.decode(), batch).get(held), list[list[Row]])[within]


async def stand_ins(connection: Connection, batch: str, parcel: int) -> list[Row]:
    """The ids of a parcel's rows, by slot, or nothing if those cannot be had either."""
    try:
        return await read_ids(connection, batch, parcel)
    except Damaged:
        return []


def unknown_row(parcel: int, slot: int) -> Row:
    return Row(UNKNOWN, 0, f"unknown-{parcel}-{slot}", b"")


def lost_row(batch: str, row: Row) -> StoredResult:
    cause = "the stored row is damaged, so it cannot run; submit it again"
    return _record(batch, row, ROW_DAMAGED, cause)


def lost_result(batch: str, row: Row, can_run: bool) -> StoredResult:
    remedy = "`batchmill retry` runs the row again" if can_run else "submit the row again"
    if row.conversation:
        remedy = "run the program again"
    return _record(batch, row, RESULT_DAMAGED, f"the stored result is damaged; {remedy}")


def is_lost(record: StoredResult | None, *codes: str) -> bool:
    """Whether this is an error for damage of these kinds, or of any."""
    wanted = codes or (ROW_DAMAGED, RESULT_DAMAGED)
    return bool(record and record.error and record.error.code in wanted)


def _record(batch: str, row: Row, code: str, cause: str) -> StoredResult:
    where = place(row.file, row.line) if row.line else "a row whose line and id are lost"
    id = batch.removeprefix("batch_") + (f"{row.index:x}" if row.line else row.custom_id)
    return row.result(id, error=RowError(code, f"{where}: {cause}", status_code=500))
