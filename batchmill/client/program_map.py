"""`map` with a program: a table's rows in, and the table that they become."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, closing, suppress
from inspect import signature
from typing import Any

from batchmill.client.async_batch import AsyncBatch
from batchmill.client.mapping import REFRESH_SECONDS, check_name, new_bar, table_in
from batchmill.client.open_batch import OpenBatch
from batchmill.client.program_rows import ProgramLines
from batchmill.inputs import Interface, Recorder, check_program_options
from batchmill.outputs import TableBuilder, arrow_table, names_beside, program_form
from batchmill.processes import ProcessPool
from batchmill.programs import Program, check_program
from batchmill.protocol import BatchmillError, InputRow, InvalidInput, RowError, nearest

Opening = Callable[..., AbstractAsyncContextManager[OpenBatch]]

_log = logging.getLogger("batchmill")


class ProgramJob:
    def __init__(
        self,
        table: object,
        program: Program,
        name: str | None,
        options: Mapping[str, Any],
        open_batch: Opening,
    ) -> None:
        """`options` are those of `open_batch`, and `id_column`."""
        if isinstance(program, str):
            raise InvalidInput(
                "after the table, `map` takes a program; give a template as `prompt=`"
            )
        check_program(program)
        check_program_options(options, Interface.PYTHON)
        self._frame, self._name = table_in(table, options), name
        known = signature(open_batch).parameters.keys()
        for option in options.keys() - {*known, "id_column"}:
            advice = nearest(option, {*known, "id_column", "name"})
            advice = advice or "; request fields go in `overrides`, or in the program's calls"
            raise InvalidInput(f"`map` with a program has no option `{option}`{advice}")
        if not isinstance(id_column := options.get("id_column"), str | None):
            raise InvalidInput(f"`id_column` must be a name, and not a {type(id_column).__name__}")
        self._form = program_form(with_input=False)
        if name is not None:
            check_name(name, self._frame.names, self._form)
        self._pages = Recorder(id_column).rows_of(self._frame)
        self._lines = ProgramLines(program, self._form, _warn)
        self._open_batch = open_batch
        self._options = {option: options[option] for option in options.keys() & known}

    async def run(self, handle: Callable[[str], AsyncBatch]) -> Any:
        with closing(TableBuilder(self._form)) as builder:
            async with self._open_batch(**self._options) as batch:
                batch.expect(self._frame.size)
                showing = asyncio.create_task(_show(batch, handle(batch.id)))
                try:
                    async with aclosing(self._lines.of(batch, self._rows())) as ordered:
                        async for page in ordered:
                            builder.add(each.data for each in page)
                finally:
                    showing.cancel()
                    await asyncio.wait([showing])
            return await asyncio.to_thread(self._joined, builder)

    async def _rows(self) -> AsyncIterator[list[InputRow]]:
        for page in self._pages:
            yield page

    def _joined(self, builder: TableBuilder) -> Any:
        import pyarrow.compute

        table, frame = builder.table(), self._frame
        with ProcessPool() as pool:
            results = arrow_table(table, pool)
        lines = results.column(0)
        # The lines never fall, so as many as rows, with none twice, are the table's own.
        is_each_once = len(lines) == frame.size and not (
            pyarrow.compute.any(pyarrow.compute.equal(lines[1:], lines[:-1])).as_py()
        )
        if not is_each_once:
            frame = frame.taken(pyarrow.compute.subtract(lines, 1).combine_chunks())
        names = names_beside(table.layout, frame.names, self._name, in_object=True)
        return frame.with_columns(results.rename_columns(names))


def _warn(error: RowError) -> None:
    _log.warning("a row has failed, and the others go on; %s", error.message)


async def _show(batch: OpenBatch, handle: AsyncBatch) -> None:
    """Keeps a bar up to date until it is cancelled."""

    def update(waiting: str | None) -> None:
        rows = batch.progress
        bar.update(rows.succeeded + rows.failed - bar.n)
        notes = (f"{batch.calls:,} calls", f"{rows.failed:,} failed" * bool(rows.failed), waiting)
        bar.set_postfix_str(", ".join(filter(None, notes)))

    with closing(new_bar(batch.progress.rows)) as bar:
        try:
            while not bar.disable:
                await asyncio.sleep(REFRESH_SECONDS)
                with suppress(BatchmillError):  # the batch itself says when the queue is lost
                    update((await handle.status()).waiting)
        finally:
            if not bar.disable:
                update(None)
