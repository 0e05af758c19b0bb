"""The parts of `map` that its two forms share: a table's rows out, and its results beside them."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, closing
from inspect import signature
from typing import Any

from batchmill.follow import USER_PAUSE, Rendered, Status, in_input_order
from batchmill.inputs import (
    Frame,
    UsedColumns,
    columns_in,
    fields_in_overrides,
    frame_of,
    labels_for,
)
from batchmill.outputs import TableBuilder, TableForm, arrow_table, names_beside
from batchmill.processes import ProcessPool
from batchmill.protocol import EMBEDDINGS_URL, InvalidInput, RowOptions, ServiceError, nearest
from batchmill.quality import DEFAULT_AGREE, check_escalation, check_labelled, is_escalated
from batchmill.submit import overrides_of

REFRESH_SECONDS = 0.5
_ESCALATING = ("escalate", "agree")
_ONE_EACH = "`map` gives one answer for each row; for several, use `submit`"


class TableJob:
    def __init__(
        self,
        table: object,
        name: str | None,
        options: Mapping[str, Any],
        submit: Callable[..., Any],
    ) -> None:
        """`options` are those of `submit`, with `escalate` and `agree`."""
        check_names(
            "map", options, {*signature(submit).parameters, "name", *_ESCALATING} - {"rows"}
        )
        self.options = {n: value for n, value in options.items() if n not in _ESCALATING}
        self.larger: str | None = options.get("escalate")
        self.agree: float = options.get("agree", DEFAULT_AGREE)
        if self.larger is not None or "agree" in options:
            check_escalation(self.larger, self.agree)
            options = self.options = self.options | {"confidence": True}
            check_labelled(overrides_of(RowOptions.among(options)))
        frame = table_in(table, options)
        if fields_in_overrides(options.get("overrides")).get("n") not in (None, 1):
            raise InvalidInput(_ONE_EACH)
        self._frame = frame
        self._name = name
        if name is not None:
            urls = [EMBEDDINGS_URL] if options.get("embed") else []
            labels = labels_for(overrides_of(RowOptions.among(options)), urls, dedupe=True)
            check_name(
                name, frame.names, TableForm(columns_in(labels, bool(self.larger)), typed=True)
            )
        self.rows = UsedColumns(frame)

    def is_to_escalate(self, status: Status) -> bool:
        """Of a batch that has ended. Once it has been escalated, this says how that went."""
        if not self.larger:
            return False
        if status.state != "completed":
            raise ServiceError(f"{status.id} is {status.state}, before its labels were certified")
        if not (status.escalation and is_escalated(status, self.larger, self.agree)):
            return True
        if _is_watched():
            print(*status.escalation.lines(), sep="\n", file=sys.stderr)
        return False

    async def joined(
        self,
        status: Status,
        form: TableForm,
        pages: AsyncGenerator[list[Rendered], None],
        pool: ProcessPool,
    ) -> Any:
        """The table, with the results of an ended batch. `pages` are of `packed_lines`."""
        with closing(TableBuilder(form)) as builder:
            async with aclosing(in_input_order(pages, Rendered)) as ordered:
                async for page in ordered:
                    builder.add(result.data for result in page)
            table = builder.table()
            results = await asyncio.to_thread(arrow_table, table, pool)
        if len(results) != status.total:
            raise InvalidInput(f"{_ONE_EACH}; these are in {status.id}")
        names = names_beside(table.layout, self._frame.names, self._name, form.columns.in_object)
        named = results.rename_columns(names)
        return await asyncio.to_thread(self._frame.with_columns, named)


def check_names(method: str, options: Mapping[str, Any], known: set[str]) -> None:
    for option in options.keys() - known:
        advice = nearest(option, known) or "; request fields go in `overrides`"
        raise InvalidInput(f"`{method}` has no option `{option}`{advice}")


def table_in(table: object, options: Mapping[str, Any]) -> Frame:
    if options.get("limit") is not None:
        raise InvalidInput("`map` answers every row; in place of `limit`, give it fewer rows")
    if (frame := frame_of(table)) is None:
        raise InvalidInput(
            "`map` takes a table of pandas, Polars or Arrow, or a Hugging Face Dataset with no"
            f" transform, and not a {type(table).__name__}; make a table of it, or give a prompt's"
            " rows to `submit`"
        )
    return frame


def check_name(name: object, given: list[str], form: TableForm) -> None:
    """A later prompt would otherwise read the old column, for the new one."""
    if not (isinstance(name, str) and name.strip()):
        raise InvalidInput('`name` must be a text, such as "judge"')
    with closing(TableBuilder(form)) as builder:
        new = names_beside(builder.table().layout, [], name, form.columns.in_object)
    if taken := [each for each in given if each.casefold() in map(str.casefold, new)]:
        raise InvalidInput(
            f"the table has a column `{taken[0]}` already; give another `name`, or drop that column"
        )


def new_bar(rows: int, done: int = 0) -> Any:
    """It shows in a terminal or a notebook, and nowhere else."""
    from tqdm.auto import tqdm  # slow to import

    return tqdm(total=rows, initial=done, unit="row", disable=not _is_watched())


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class RowBar:
    def __init__(self, status: Status) -> None:
        self._bar = new_bar(status.total, status.total - status.pending)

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
