"""A table in Arrow's types: in memory, or as Parquet, a row group at a time."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from batchmill.outputs.kinds import arrow_type, converter
from batchmill.outputs.table import Table, TableLayout
from batchmill.process_pool import ProcessPool

GROUP_BYTES = 16 << 20


def write_parquet(file: IO[bytes], table: Table, pool: ProcessPool) -> None:
    import pyarrow.parquet  # slow to import, and the pool's processes do without it

    with pyarrow.parquet.ParquetWriter(file, _schema_of(table), compression="zstd") as writer:
        group, size = [], 0
        for part in _parts(table, pool):
            group.append(part)
            if (size := size + part.nbytes) >= GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pyarrow.concat_tables(group))


def arrow_table(table: Table, pool: ProcessPool) -> Any:
    import pyarrow

    return pyarrow.concat_tables([*_parts(table, pool)] or [_schema_of(table).empty_table()])


def _schema_of(table: Table) -> Any:
    import pyarrow

    return pyarrow.schema([(name, arrow_type(kind)) for name, kind in table.layout.columns.items()])


def _parts(table: Table, pool: ProcessPool) -> Iterator[Any]:
    import pyarrow

    schema = _schema_of(table)
    for columns in pool.map(partial(_columns, table.layout), table.pages):
        yield pyarrow.table(columns, schema=schema)


def _columns(layout: TableLayout, page: list[bytes]) -> list[Any]:
    columns = zip(*layout.lines(page), strict=True)
    return [
        column if kind in ("integer", "boolean") else list(map(converter(kind), column))
        for kind, column in zip(layout.columns.values(), columns, strict=True)
    ]
