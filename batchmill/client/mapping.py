"""The parts of `map` that its two forms share: a table's rows out, and its results beside them."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from msgspec.structs import replace

from batchmill.follow import USER_PAUSE, Rendered, Rendering, Status, in_input_order
from batchmill.inputs import AnswerColumns, UsedColumns, frame_of
from batchmill.outputs import TableBuilder, arrow_table, names_beside, packed_lines
from batchmill.process_pool import ProcessPool
from batchmill.protocol import InvalidInput, ServiceError

REFRESH_SECONDS = 0.5
_ONE_EACH = "`map` gives one answer for each row; for several, use `submit`"


class TableJob:
    def __init__(self, table: object, options: Mapping[str, Any]) -> None:
        """`options` are those of `submit`."""
        if (frame := frame_of(table)) is None:
            raise InvalidInput(
                "`map` takes a table of pandas, Polars or Arrow, or a Hugging Face Dataset with no"
                f" transform, and not a {type(table).__name__}; `submit` takes other rows"
            )
        if (options.get("overrides") or {}).get("n") not in (None, 1):
            raise InvalidInput(_ONE_EACH)
        self._frame = frame
        self._embeds = options.get("embed") is not None
        self.rows = UsedColumns(frame)

    def rendering(self, columns: AnswerColumns, pool: ProcessPool) -> Rendering:
        return Rendering(partial(packed_lines, columns, False, False), pool)

    async def joined(
        self,
        status: Status,
        columns: AnswerColumns,
        pages: AsyncGenerator[list[Rendered], None],
        pool: ProcessPool,
    ) -> Any:
        """The table, with the results of an ended batch. `pages` are in our `rendering`."""
        with closing(TableBuilder(replace(columns, embeds=self._embeds))) as builder:
            async with aclosing(in_input_order(pages, Rendered)) as ordered:
                async for page in ordered:
                    builder.add(result.data for result in page)
            table = builder.table()
            results = await asyncio.to_thread(arrow_table, table, pool)
        if len(results) != status.total:
            raise InvalidInput(f"{_ONE_EACH}; these are in {status.id}")
        named = results.rename_columns(names_beside(table.layout, self._frame.names))
        return await asyncio.to_thread(self._frame.with_columns, named)


class RowBar:
    """Shows in a terminal or a notebook, and nowhere else."""

    def __init__(self, status: Status) -> None:
        from tqdm.auto import tqdm  # slow to import

        is_seen = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        done = status.total - status.pending
        self._bar = tqdm(total=status.total, initial=done, unit="row", disable=not is_seen)

    def show(self, status: Status) -> Status:
        """Raises `ServiceError` at a pause that nobody asked for, which only a person can end."""
        if status.state == "paused" and status.waiting != USER_PAUSE:
            raise ServiceError(f"{status.id} is {status.waiting}")
        self._bar.update(status.succeeded + status.failed - self._bar.n)
        failed = f"{status.failed:,} failed" if status.failed else ""
        self._bar.set_postfix_str(status.waiting or failed)
        return status

    def close(self) -> None:
        self._bar.close()
