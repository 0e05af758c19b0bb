"""Results as a table: their lines, beside the input's columns."""

import pickle
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from batchmill.inputs import Kind, cells
from batchmill.outputs.kinds import common
from batchmill.outputs.lines import (
    ANSWER,
    FIRST,
    INPUT,
    LAST,
    MEASURED,
    OPTIONAL,
    OWN,
    OWN_KINDS,
    PASSED_ON,
    AddedColumns,
    TableForm,
    confidence_column,
)
from batchmill.protocol import WHOLE_ANSWER, InvalidInput

Key = tuple[str, str]  # where a column comes from, and its name there

_OF_TEXT = (
    *("content", "reasoning", "tool_calls", "finish_reason"),
    *("completion_tokens", "reasoning_tokens"),
)
_OF_PROGRAMS = ("calls", "completion_tokens", "reasoning_tokens")
_OF_POOLING = ("embedding", "document", "relevance_score")
PAGE_BYTES = 1 << 19

_split = msgspec.msgpack.Decoder(tuple[bytes, bytes]).decode


class TableLayout(Struct, frozen=True):
    columns: dict[str, Kind]
    keys: list[Key]
    spellings: dict[str, str]
    typed: frozenset[str]  # the input's columns that have their own type, and take exact values

    def lines(self, page: list[bytes]) -> Iterator[list[Any]]:
        origins = {origin: at for at, origin in enumerate((INPUT, ANSWER, MEASURED, OWN))}
        places = [(origins[origin], name) for origin, name in self.keys]
        for packed in page:
            given, exact, lines = pickle.loads(packed)
            if exact:
                names = _respelled(dict.fromkeys(given), self.spellings).keys()
                pairs = zip(given, names, strict=True)
                given |= {
                    name: exact[name] for name, own in pairs if name in exact and own in self.typed
                }
            given = _respelled(given, self.spellings)
            for line in lines:
                parts = (given, *line)
                yield [parts[at].get(name) for at, name in places]


class Table(Struct, frozen=True):
    layout: TableLayout
    pages: Callable[[], Iterator[list[bytes]]]  # each for `layout.lines`

    def untyped(self, name: str) -> "Table":
        """The same, with a column of the input typed by its cells."""
        return Table(replace(self.layout, typed=self.layout.typed - {name}), self.pages)


class TableBuilder:
    """The columns are known only after the last row, so the lines wait on scratch disk."""

    def __init__(self, form: TableForm, typed: Collection[str] = ()) -> None:
        """`typed` are the input's columns that have a type of their own."""
        self._form, columns = form, form.columns
        self._typed = typed
        self._kinds: dict[Key, Kind] = {}
        for name, kind in columns.kinds.items():
            self._kinds[ANSWER, name] = kind
            if name in columns.measured:
                self._kinds[MEASURED, confidence_column(name)] = "number"
        self._spellings = {name.casefold(): name for name in reversed(list(typed))}
        self._scratch = tempfile.TemporaryFile()  # noqa: SIM115
        self._added: dict[bytes, None] = {}
        self._rows: list[bytes] = []
        self._size = self._pages = 0

    def add(self, packed: Iterable[bytes]) -> None:
        """Takes what `packed_lines` gave."""
        for added, row in map(_split, packed):
            self._added[added] = None
            self._rows.append(row)
            self._size += len(row)
            if self._size >= PAGE_BYTES:
                self._end_page()

    def add_columns(self, added: AddedColumns) -> None:
        given = {name: kind for origin, name, kind in added if origin == INPUT}
        respelled = [(INPUT, *each) for each in _respelled(given, self._spellings).items()]
        for origin, name, kind in [*respelled, *(each for each in added if each[0] != INPUT)]:
            self._kinds[origin, name] = common(self._kinds.get((origin, name)), kind)
        if (most := self._form.max_columns) and len(self._kinds) > most:
            raise InvalidInput(
                "the rows' metadata has so many different keys that the table would have over "
                f"{most:,} columns; take the results as JSON lines"
            )

    def columns(self) -> AddedColumns:
        """Those that the rows have shown, as another builder can `add_columns`."""
        self._end_page()
        return [(*key, kind) for key, kind in self._kinds.items()]

    def table(self) -> Table:
        """A chosen column that no row has is empty."""
        keys, kinds = self._all_columns()
        if self._form.chosen:
            keys = {name: _key_for(name, keys) or (INPUT, name) for name in self._form.chosen}
        columns = {name: kinds.get(key) for name, key in keys.items()}
        layout = TableLayout(columns, [*keys.values()], self._spellings, frozenset(self._typed))
        return Table(layout, self._read)

    def lacking(self) -> str | None:
        """What to say if no row so far has one of the chosen columns."""
        keys, kinds = self._all_columns()
        if self._form.of_program and not any(key[0] in (ANSWER, PASSED_ON) for key in kinds):
            return None  # no row has shown what the program returns, as when all have failed
        absent = (name for name in self._form.chosen if not _key_for(name, keys))
        return next((cells.no_column(name, keys) for name in absent), None)

    def close(self) -> None:
        self._scratch.close()

    def _all_columns(self) -> tuple[dict[str, Key], dict[Key, Kind]]:
        self._end_page()
        kinds = self._kinds | self._own_kinds()
        for name in [name for origin, name in kinds if origin == PASSED_ON]:
            if (ANSWER, name) in kinds:
                kinds[ANSWER, name] = common(kinds[ANSWER, name], kinds[PASSED_ON, name])
        if not any(origin == INPUT for origin, _ in kinds):  # as when no row has ended yet
            kinds |= {(INPUT, name): None for name in self._typed}
        keys = [
            *(key for name in FIRST if (key := (OWN, name)) in kinds),
            *(key for key in kinds if key[0] == INPUT),
            *(key for key in kinds if key[0] in (ANSWER, MEASURED)),
            *(key for name in LAST if (key := (OWN, name)) in kinds),
        ]
        return dict(zip(_names(keys), keys, strict=True)), kinds

    def _read(self) -> Iterator[list[bytes]]:
        self._scratch.seek(0)
        return (pickle.load(self._scratch) for _ in range(self._pages))

    def _own_kinds(self) -> dict[Key, Kind]:
        seen = {name for origin, name in self._kinds if origin == OWN}
        columns = self._form.columns
        # A folder's options, and the oldest stored batches, may not say what the rows are for.
        is_pooled = not (columns.embeds or columns.reranks) and not seen.isdisjoint(_OF_POOLING)
        names = OWN_KINDS.keys() - {*OPTIONAL, *_OF_TEXT, *_OF_POOLING, "raw", "calls"}
        if self._form.of_program:
            names = names - {"choice"} | {*_OF_PROGRAMS}
        if "content" in seen or (columns.generates and not is_pooled):
            names.update(_OF_TEXT, ["raw"] * self._form.raw)
        names.update(
            ["embedding"] * columns.embeds, ["document", "relevance_score"] * columns.reranks
        )
        names.update(["shared_answer"] * columns.shares, ["model"] * columns.escalated)
        return {(OWN, name): OWN_KINDS[name] for name in names - seen}

    def _end_page(self) -> None:
        for added in self._added:
            self.add_columns(msgspec.msgpack.decode(added))
        if self._rows:
            pickle.dump(self._rows, self._scratch)
            self._pages += 1
        self._added, self._rows, self._size = {}, [], 0


@contextmanager
def table_of(
    pages: Iterable[list[bytes]], form: TableForm, typed: Collection[str] = ()
) -> Iterator[Table]:
    with closing(TableBuilder(form, typed)) as builder:
        has_rows = False
        for page in pages:
            builder.add(page)
            has_rows |= bool(page)
        if has_rows and (problem := builder.lacking()):
            raise InvalidInput(f"cannot write the chosen columns: {problem}")
        yield builder.table()


def _key_for(name: str, keys: dict[str, Key]) -> Key | None:
    """An answer's field goes by its own name too, whichever columns the input gains."""
    answers = [key for key in keys.values() if key in ((ANSWER, name), (MEASURED, name))]
    return keys.get(name) or next(iter(answers), None)


def _respelled(given: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """A column that shards spell in different letter cases keeps its first spelling."""
    columns = {}
    for name, cell in given.items():
        first = spellings.setdefault(name.casefold(), name)
        columns[name if first in given or first in columns else first] = cell
    return columns


def _names(keys: list[Key]) -> list[str]:
    """A name that two origins share gets the origin's prefix, in each but our own."""
    users: dict[str, set[str]] = {}
    for origin, name in keys:
        users.setdefault(name.casefold(), set()).add(origin)  # SQL ignores letter case
    taken = set(users)
    names = []
    for origin, name in keys:
        if origin != OWN and len(users[name.casefold()]) > 1:
            while name.casefold() in taken:
                name = f"{origin}_{name}"
            taken.add(name.casefold())
        names.append(name)
    return names


def names_beside(
    layout: TableLayout, given: list[str], name: str | None, in_object: bool
) -> list[str]:
    """The columns' names in a table that has the `given` ones already, and keeps them."""
    wanted = list(layout.columns) if name is None else _under(name, layout, in_object)
    own = {each.casefold() for each in given}
    taken = own | {each.casefold() for each in wanted}
    names = []
    for (origin, _), each in zip(layout.keys, wanted, strict=True):
        if each.casefold() in own:
            while each.casefold() in taken:
                each = f"{'result' if origin == OWN else ANSWER}_{each}"
            taken.add(each.casefold())
        names.append(each)
    return names


def _under(name: str, layout: TableLayout, in_object: bool) -> list[str]:
    """The column that holds the whole answer has the name alone."""
    if (ANSWER, WHOLE_ANSWER) in layout.keys and not in_object:
        special = {
            (ANSWER, WHOLE_ANSWER): name,
            (MEASURED, confidence_column(WHOLE_ANSWER)): confidence_column(name),
        }
    else:
        special = {(OWN, "content" if (OWN, "content") in layout.keys else "embedding"): name}
    return [
        special.get(key, f"{name}_{own}")
        for key, own in zip(layout.keys, layout.columns, strict=True)
    ]
