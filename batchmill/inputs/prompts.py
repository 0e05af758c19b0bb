"""Turning a record into a request, through a sandboxed template. A cell is never evaluated."""

import functools
import io
import json
from collections.abc import Collection, Iterator
from typing import Any

import jinja2
import msgspec
from jinja2 import meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill.inputs import cells
from batchmill.inputs.records import record_in
from batchmill.inputs.text import is_undecoded
from batchmill.protocol import (
    EMBEDDINGS_URL,
    InputRow,
    InvalidInput,
    Refusal,
    check_counts,
    detached,
    excerpt,
)

WHOLE_ROW = "row"
_SPELLING = "a column called `Product name` is {{ product_name }} or {{ row['Product name'] }}"


class _Columns(dict[str, Any]):
    """A record whose columns answer to any letter case."""

    def __missing__(self, name: str) -> Any:
        found = _spellings(name, self)
        if len(found) > 1:
            raise Refusal(cells.ambiguous(name, found))
        if not found:
            raise KeyError(name)
        return self[found[0]]


_cached_spellings = functools.lru_cache(256)(cells.spellings_of)


def _spellings(name: str, columns: Collection[str]) -> list[str]:
    if isinstance(columns, dict) and name in columns:
        return [name]
    is_small = sum(map(len, columns)) <= 10_000  # the cache keeps every name
    return (_cached_spellings if is_small else cells.spellings_of)(name, tuple(columns))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*"})

    def __init__(self) -> None:
        super().__init__(
            undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_printed
        )
        self.globals.clear()  # or else a missing column called `range` would be Jinja's function
        self.filters["tojson"] = _as_json  # Jinja's own is for HTML: it escapes ' < > and é

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field comes before a method, for the sake of fields called `items` or `values`."""
        return self.getitem(obj, attribute)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Text times a cell's number can be of any length."""
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list) and isinstance(times, int):
                check_counts(characters=len(cells.text_of(repeated)) * times)
        return super().call_binop(context, operator, left, right)


def _printed(value: object) -> str:
    return str(value) if isinstance(value, jinja2.Undefined) else cells.text_of(value)


def _as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


class Prompter:
    def __init__(
        self, prompt: str, system: str | None, id_column: str | None, embeds: bool = False
    ) -> None:
        """With `embeds`, the prompt is a text to embed."""
        asking = "embed" if embeds else "prompt"
        if is_undecoded(prompt + (system or "")):
            raise InvalidInput("the template is not valid UTF-8")
        self._given = (prompt, system, id_column, embeds)
        self._embeds = embeds
        self._id_column = id_column
        self._templates: dict[str, jinja2.Template] = {}
        self._variables: set[str] = set()
        self._picks_from_row = False
        needed: list[str] = []
        uses = 0
        for role, option, source in (("system", "system", system), ("user", asking, prompt)):
            if source is None:
                continue
            sandbox = _Sandbox()
            try:
                tree = sandbox.parse(source)
                variables = meta.find_undeclared_variables(tree)
                needed += _needed(tree, variables)
                uses += sum(node.name in variables for node in tree.find_all(nodes.Name))
                self._picks_from_row |= any(_picked(node) for node in tree.find_all(nodes.Expr))
                self._templates[role] = sandbox.from_string(source)
            except jinja2.TemplateSyntaxError as error:
                raise InvalidInput(
                    f"--{option} is not a valid template: {error.message}; {_SPELLING}"
                ) from None
            self._variables |= variables
        if not self._variables:
            raise InvalidInput(
                f"--{asking} names no column, so every row would be the same; put a column in "
                "double braces, as in 'Summarise: {{ text }}'"
            )
        # All that a prompt draws on, if that is known: not with `default` or the whole row.
        self._asked = list(dict.fromkeys(needed)) if uses == len(needed) else []
        self.needed = list(dict.fromkeys([*needed, *([id_column] if id_column else [])]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _prompter, self._given

    def lacking(self, columns: Collection[str]) -> list[str]:
        """The needed columns that are not among these."""
        return [name for name in self.needed if not _spellings(name, columns)]

    def may_use(self, column: str) -> bool:
        if WHOLE_ROW in self._variables:
            return True
        return cells.folded(column) in map(cells.folded, [*self._variables, *self.needed])

    def row_for(self, item: InputRow) -> tuple[InputRow, Collection[str]]:
        """A record's row, and its columns unless it was unreadable.

        A row that is refused still has its id, if it can, and its metadata.
        """
        record, as_json, unreadable = record_in(item.value, self._id_column)
        row: dict[str, Any] = {"metadata": msgspec.Raw(as_json)}
        columns = _Columns({name: "" if cell is None else cell for name, cell in record.items()})
        refusal = unreadable = item.refusal or unreadable
        try:
            if self._id_column and _spellings(self._id_column, columns):
                row["custom_id"] = _id_from(columns[self._id_column])
            if refusal is None and self._embeds:
                text = self._messages(columns)[0]["content"]
                row |= {"url": EMBEDDINGS_URL, "body": {"input": text}}
            elif refusal is None:
                row["messages"] = self._messages(columns)
        except Refusal as error:
            refusal = refusal or detached(error)
        text = msgspec.json.encode(row).decode()
        return InputRow(text, item.line, item.file, refusal), () if unreadable else record

    def _messages(self, columns: _Columns) -> list[dict[str, str]]:
        if lacking := self.lacking(columns):
            raise Refusal(cells.no_column(lacking[0], columns))
        # Such as a line of totals or of units, whose answer would be about nothing.
        if self._asked and not any(str(columns[name]).strip() for name in self._asked):
            raise Refusal(f"the row is empty in {cells.listed(self._asked)}")
        values = {name: columns[name] for name in self._variables if _spellings(name, columns)}
        if self._picks_from_row or WHOLE_ROW not in values:
            values[WHOLE_ROW] = columns
        try:
            texts = {role: _rendered(each, values) for role, each in self._templates.items()}
        except Refusal:
            raise
        except Exception as error:  # a template can raise whatever its operators do
            cause = excerpt(str(error) or type(error).__name__, 300)
            raise Refusal(f"the template fails on this row: {cause}") from None
        return [
            {"role": role, "content": text}
            for role, text in texts.items()
            if text or role == "user"
        ]


@functools.lru_cache(1)
def _prompter(prompt: str, system: str | None, id_column: str | None, embeds: bool) -> Prompter:
    """Another process compiles the templates once, and not for each chunk of rows."""
    return Prompter(prompt, system, id_column, embeds)


def _rendered(template: jinja2.Template, values: dict[str, Any]) -> str:
    """A loop over a row's list can write far more than the row holds."""
    text = io.StringIO()
    characters = 0
    for count, piece in enumerate(template.generate(values)):
        characters += len(piece)
        check_counts(characters, values=count)
        text.write(piece)
    return text.getvalue()


def _id_from(cell: object) -> str:
    # One empty cell is enough for pandas to turn a column of whole numbers into floats.
    whole = isinstance(cell, float) and cell.is_integer()
    return cells.text_of(cell).removesuffix(".0" if whole else "")


def _picked(node: nodes.Node) -> str | None:
    """The column in `row.name` or `row["name"]`."""
    if not isinstance(node, nodes.Getattr | nodes.Getitem):
        return None
    if not (isinstance(node.node, nodes.Name) and node.node.name == WHOLE_ROW):
        return None
    if isinstance(node, nodes.Getattr):
        return node.attr
    return str(node.arg.value) if isinstance(node.arg, nodes.Const) else None


def _needed(tree: nodes.Template, variables: set[str]) -> Iterator[str]:
    """The columns that a template names, but for those that it can do without."""

    def column(node: nodes.Node | None) -> str | None:
        if isinstance(node, nodes.Name):
            return node.name if node.name in variables - {WHOLE_ROW} else None
        return _picked(node) if node and WHOLE_ROW in variables else None

    guards = ("default", "d", "defined", "undefined")
    optional = {
        column(node.node)
        for node in tree.find_all((nodes.Filter, nodes.Test))
        if isinstance(node, nodes.Filter | nodes.Test) and node.name in guards
    }
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}
    for node in tree.find_all(nodes.Expr):
        if id(node) not in methods and (name := column(node)) and name not in optional:
            yield name
