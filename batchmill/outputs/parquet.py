"""A table as Parquet, a row group at a time."""

from functools import partial
from typing import IO, Any

from batchmill.inputs import cells
from batchmill.outputs.table import Table, TableLayout
from batchmill.process_pool import ProcessPool

GROUP_BYTES = 16 << 20
TYPES = {"string": "string", "integer": "int64", "number": "float64", "boolean": "bool"}


def write_parquet(file: IO[bytes], table: Table, pool: ProcessPool) -> None:
    import pyarrow.parquet  # slow to import, and the pool's processes do without it

    schema = pyarrow.schema([(name, TYPES[kind]) for name, kind in table.layout.columns.items()])
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        group, size = [], 0
        for columns in pool.map(partial(_columns, table.layout), table.pages):
            group.append(part := pyarrow.table(columns, schema=schema))
            if (size := size + part.nbytes) >= GROUP_BYTES:
                writer.write_table(pyarrow.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pyarrow.concat_tables(group))


def _columns(layout: TableLayout, page: list[bytes]) -> list[Any]:
    columns = zip(*layout.lines(page), strict=True)
    return [
        [cell if cell is None else cells.text_of(cell) for cell in column]
        if kind == "string"
        else column
        for kind, column in zip(layout.columns.values(), columns, strict=True)
    ]
