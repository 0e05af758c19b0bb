"""A table in Arrow's types: in memory, or as Parquet, a row group at a time."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from batchmill.inputs import cells
from batchmill.outputs.kinds import arrow_type, converter
from batchmill.outputs.lines import INPUT
from batchmill.outputs.table import Table, TableLayout
from batchmill.processes import ProcessPool

if TYPE_CHECKING:
    from batchmill.outputs.input_types import TypedInput

GROUP_BYTES = 16 << 20
CHUNK_BYTES = 4 << 20  # of a table in memory


def write_parquet(file: IO[bytes], table: Table, typed: "TypedInput", pool: ProcessPool) -> None:
    write_pages(file, schema_of(table.layout, typed), arrow_pages(table, typed, pool))


def write_pages(
    file: IO[bytes], schema: Any, pages: Iterable[Any], footer: dict[bytes, bytes] | None = None
) -> None:
    import pyarrow.parquet  # slow to import, and the pool's processes do without it

    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _joined(pages, GROUP_BYTES):
            writer.write_table(group)
        if footer:
            writer.add_key_value_metadata(footer)


def arrow_table(table: Table, pool: ProcessPool) -> Any:
    import pyarrow

    # Pages keep the room that they grew into, and Arrow's own allocator rounds sizes up.
    # Together, that would be half as much again as the table.
    groups = _joined(arrow_pages(table, None, pool), CHUNK_BYTES)
    chunks = [group.combine_chunks(pyarrow.system_memory_pool()) for group in groups]
    return pyarrow.concat_tables(chunks or [schema_of(table.layout, None).empty_table()])


def _joined(pages: Iterable[Any], least_bytes: int) -> Iterator[Any]:
    import pyarrow

    group, size = [], 0
    for page in pages:
        group.append(page)
        if (size := size + page.nbytes) >= least_bytes:
            yield pyarrow.concat_tables(group)
            group, size = [], 0
    if group:
        yield pyarrow.concat_tables(group)


def typed_names(layout: TableLayout) -> list[str | None]:
    """For each column, its name in the input if it has a type of its own."""
    return [
        name if origin == INPUT and name in layout.typed else None for origin, name in layout.keys
    ]


def schema_of(layout: TableLayout, typed: "TypedInput | None") -> Any:
    import pyarrow

    columns = list(zip(typed_names(layout), layout.columns.items(), strict=True))
    fields = [
        typed.field(own, name) if typed and own is not None else (name, arrow_type(kind))
        for own, (name, kind) in columns
    ]
    return pyarrow.schema(
        fields, typed and typed.metadata({own: n for own, (n, _) in columns if own is not None})
    )


def arrow_pages(table: Table, typed: "TypedInput | None", pool: ProcessPool) -> Iterator[Any]:
    import pyarrow

    names, schema = typed_names(table.layout), schema_of(table.layout, typed)
    for columns in pool.map(partial(_columns, table.layout), table.pages()):
        arrays = [
            typed.array(own, column) if typed and own is not None else column
            for own, column in zip(names, columns, strict=True)
        ]
        yield pyarrow.table(arrays, schema=schema)


def _columns(layout: TableLayout, page: list[bytes]) -> list[list[Any]]:
    columns = [*zip(*layout.lines(page), strict=True)] or [()] * len(layout.keys)
    kinds = zip(typed_names(layout), layout.columns.values(), strict=True)
    return [
        cells.each(column, converter(kind)) if own is None else list(column)
        for (own, kind), column in zip(kinds, columns, strict=True)
    ]
