"""The table that a job will give, known before it runs, so that a misspelt column costs nothing."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice

from batchmill.inputs import columns_in, labels_for
from batchmill.outputs.lines import TableForm, packed_lines
from batchmill.outputs.table import TableBuilder
from batchmill.protocol import (
    EMBEDDINGS_URL,
    InputRow,
    InvalidInput,
    Refusal,
    RowOptions,
    record_for,
)
from batchmill.submit import RowBuilder, overrides_of

SAMPLE_ROWS = 1000  # a column that none of this many first rows has is taken to be a mistake


def form_for(
    asked: RowOptions,
    raw: bool = False,
    chosen: Sequence[str] = (),
    url: str | None = None,
    escalated: bool = False,
) -> TableForm:
    """`url` is the rows' endpoint, where the options do not tell it."""
    urls = [EMBEDDINGS_URL if asked.embed else url]
    columns = columns_in(labels_for(overrides_of(asked), urls, asked.dedupe), escalated)
    return TableForm(columns, typed=True, raw=raw, chosen=tuple(chosen))


def checking_columns(
    rows: Iterator[InputRow],
    asked: RowOptions,
    raw: bool,
    chosen: Sequence[str],
    escalated: bool = False,
) -> Iterator[InputRow]:
    """The same rows. Raises `InvalidInput`, before the last, if their table would lack a column."""
    if chosen and (first := next(rows, None)):
        with closing(RowBuilder(overrides_of(asked))) as parser:
            taken = parser.take(first)
            form = form_for(asked, raw, chosen, taken[1].url if taken else None, escalated)
            with closing(TableBuilder(form)) as builder:
                for item in chain([first], islice(rows, SAMPLE_ROWS - 1)):
                    if taken := parser.take(item):
                        builder.add([packed_lines(form, record_for(taken[0], Refusal(""), 0))])
                    yield item
                    if not (problem := builder.lacking()):
                        break
                else:
                    raise InvalidInput(f"cannot write the chosen columns: {problem}")
    yield from rows
