"""An input's records through a program, and back in their order as the lines of a table."""

from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, closing

from batchmill.follow import Rendered, in_input_order
from batchmill.inputs import copied
from batchmill.outputs import GivenRow, LinePacker, TableForm
from batchmill.programs import BatchCalls, Program, ProgramRow, RowOutcome, run_program
from batchmill.protocol import InputRow, ParsedRow, Refusal, Refusals, RowError, place
from batchmill.submit import RowBuilder, default_id

# Takes a row's error, its flags and its packed lines.
Wrap = Callable[[RowError | None, tuple[str, ...], bytes], bytes]


class ProgramLines:
    """Only the rows that are open stay in memory. Those that end early wait on scratch disk."""

    def __init__(
        self,
        program: Program,
        form: TableForm,
        tell: Callable[[RowError], object],
        wrap: Wrap | None = None,
    ) -> None:
        """`tell` gets the first error of each code at once, as one mistake may fail every row."""
        self.outcomes: Counter[str] = Counter()  # rows that "succeeded", "failed" or "cancelled"
        self.flags: Counter[str] = Counter()  # rows that have each
        self.failures = Refusals()
        self._program = program
        self._packer = LinePacker(form)
        self._tell, self._wrap = tell, wrap
        self._told: set[str] = set()
        self._open: dict[int, GivenRow] = {}

    def of(
        self, batch: BatchCalls, pages: AsyncIterator[list[InputRow]]
    ) -> AsyncGenerator[list[Rendered], None]:
        """The value of each of those rows is a `Record`."""
        return in_input_order(self._as_they_end(batch, pages), Rendered)

    async def _as_they_end(
        self, batch: BatchCalls, pages: AsyncIterator[list[InputRow]]
    ) -> AsyncGenerator[list[Rendered], None]:
        async with (
            aclosing(self._given(pages)) as rows,
            aclosing(run_program(batch, self._program, rows)) as outcomes,
        ):
            async for page in outcomes:
                yield [Rendered(each.index, self._packed(each), False) for each in page]

    async def _given(
        self, pages: AsyncIterator[list[InputRow]]
    ) -> AsyncGenerator[list[ProgramRow], None]:
        index = 0
        with closing(RowBuilder({})) as builder:
            async for page in pages:
                rows = []
                for item, (id, refusal) in zip(page, _ids_of(page, builder), strict=True):
                    copies = {name: copied(value) for name, value in item.value.values.items()}
                    self._open[index] = GivenRow(item, id, copies)
                    index += 1
                    error = _error_for(item, refusal) if refusal else None
                    rows.append(ProgramRow(copies, item.line, item.file, item.value.id, error))
                yield rows

    def _packed(self, outcome: RowOutcome) -> bytes:
        lines, error = self._packer.pack(self._open.pop(outcome.index), outcome)
        if outcome.flags:
            self.flags.update(outcome.flags)
        if error and error.status_code:
            self.failures.add(error.message.partition("\n")[0])
            if error.code not in self._told:
                self._told.add(error.code)
                self._tell(error)
        self.outcomes[
            ("failed" if error.status_code else "cancelled") if error else "succeeded"
        ] += 1
        return self._wrap(error, outcome.flags, lines) if self._wrap else lines


def _error_for(item: InputRow, refusal: Refusal) -> RowError:
    message = f"{place(item.file, item.line)}: {refusal}"
    return RowError(refusal.code, message, refusal.param, refusal.status)


def _ids_of(page: list[InputRow], builder: RowBuilder) -> list[tuple[str, Refusal | None]]:
    """Each row's id, and why it cannot run, which may be that another has its id."""
    if all(item.value.id is None for item in page):
        return [(default_id(item.file, item.line), item.refusal) for item in page]
    numbered = builder.number((i.file, i.line, ParsedRow(i.value.id)) for i in page)
    pairs = zip(page, numbered, strict=True)
    return [(row.custom_id, item.refusal or parsed.refusal) for item, (row, parsed) in pairs]
