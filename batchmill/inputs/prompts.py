"""Turning a record into a request, through a sandboxed template. A cell is never evaluated."""

import functools
import re
from collections.abc import Collection
from typing import Any

import jinja2
import msgspec
from jinja2 import meta, nodes

from batchmill.inputs import cells
from batchmill.inputs.documents import TEXT, Document
from batchmill.inputs.images import ImageReader
from batchmill.inputs.option_names import Interface
from batchmill.inputs.records import id_from, record_in
from batchmill.inputs.sandbox import Sandbox, media_in, no_media, rendered
from batchmill.inputs.template_uses import (
    WHOLE_ROW,
    bind_images,
    needed_by,
    picked,
    takes_whole_row,
)
from batchmill.inputs.text import is_undecoded
from batchmill.protocol import (
    EMBEDDINGS_URL,
    MAX_SPANS,
    InputRow,
    InvalidInput,
    Refusal,
    TextSpan,
    check_counts,
    detached,
)

# Unicode sets these aside for a program's own use.
_START, _END = "\ufdd0", "\ufdd1"
_MARKED = re.compile(f"{_START}([^{_START}{_END}]*){_END}")
_SPELLING = "a column called `Product name` is {{ product_name }} or {{ row['Product name'] }}"


class _Columns(dict[str, Any]):
    """A record whose columns answer to any letter case."""

    def __missing__(self, name: str | int) -> Any:
        found = _spellings(name := str(name), self)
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


class Prompter:
    def __init__(
        self,
        prompt: str,
        system: str | None,
        id_column: str | None,
        embeds: bool,
        shorten: str | None,
        interface: Interface,
    ) -> None:
        """With `embeds`, the prompt is a text to embed."""
        asking = "embed" if embeds else "prompt"
        if is_undecoded(prompt + (system or "")):
            raise InvalidInput("the template is not valid UTF-8")
        self._given = (prompt, system, id_column, embeds, shorten, interface)
        self._embeds = embeds
        self._id_column = id_column
        self._shorten = shorten
        self._templates: dict[str, jinja2.Template] = {}
        self._variables: set[str] = set()
        self._picks_from_row = self._takes_row = False
        self._images: ImageReader | None = None
        needed: list[str] = []
        uses = 0
        for role, option, source in (("system", "system", system), ("user", asking, prompt)):
            if source is None:
                continue
            sandbox = Sandbox()
            try:
                tree = sandbox.parse(source)
                has_images = _has_images(tree, option, shorten, interface)
                variables = meta.find_undeclared_variables(tree)
                needed += needed_by(tree, variables)
                uses += sum(node.name in variables for node in tree.find_all(nodes.Name))
                self._picks_from_row |= any(picked(node) for node in tree.find_all(nodes.Expr))
                self._takes_row |= WHOLE_ROW in variables and takes_whole_row(tree)
                self._templates[role] = sandbox.from_string(tree)
            except jinja2.TemplateSyntaxError as error:
                raise InvalidInput(
                    f"{interface.option(option)} is not a valid template: {error.message}; "
                    + _SPELLING
                ) from None
            self._variables |= variables
            if has_images:
                strings = tuple(str(node.value) for node in tree.find_all(nodes.Const))
                self._images = ImageReader(strings, interface is not Interface.HTTP)
        if not self._variables:
            raise InvalidInput(
                f"{interface.option(asking)} names no column, so every row would be the same; "
                "put a column in double braces, as in 'Summarise: {{ text }}'"
            )
        if shorten is not None and not self._is_printed(shorten):
            raise InvalidInput(
                f"{interface.option('shorten')} names `{shorten}`, which no template uses, only "
                + cells.listed(sorted(self._variables))
            )
        # All that a prompt draws on, if that is known: not with `default` or the whole row.
        self._asked = list(dict.fromkeys(needed)) if uses == len(needed) else []
        self.needed = list(dict.fromkeys([*needed, *filter(None, (id_column, shorten))]))

    def __reduce__(self) -> tuple[Any, ...]:
        return _prompter, self._given

    def lacking(self, columns: Collection[str]) -> list[str]:
        """The needed columns that are not among these."""
        return [name for name in self.needed if not _spellings(name, columns)]

    def may_use(self, column: str) -> bool:
        return self._is_printed(column) or cells.folded(column) in map(cells.folded, self.needed)

    def _is_printed(self, column: str) -> bool:
        return WHOLE_ROW in self._variables or cells.folded(column) in map(
            cells.folded, self._variables
        )

    def row_for(self, item: InputRow) -> tuple[InputRow, Collection[str]]:
        """A record's row, and its columns unless it was unreadable.

        A row that is refused still has its id, if it can, and its metadata.
        """
        document = item.value if isinstance(item.value, Document) else None
        value = document.record if document else item.value
        record, as_json, unreadable = record_in(value, self._id_column)
        row: dict[str, Any] = {"metadata": msgspec.Raw(as_json)}
        columns = _Columns({name: "" if cell is None else cell for name, cell in record.items()})
        refusal = unreadable = item.refusal or unreadable
        text = ""
        try:
            if self._id_column and _spellings(self._id_column, columns):
                row["custom_id"] = id_from(columns[self._id_column])
            if refusal is None:
                request = self._request(columns, document)
                whole = self._line(row | ({"body": request} if self._embeds else request))
                check_counts(characters=len(whole))  # here, the row can still keep its metadata
                text = whole
        except Refusal as error:
            refusal = refusal or detached(error)
        text = text or self._line(row)
        filled = InputRow(text, item.line, item.file, refusal, item.types, item.exact)
        return filled, () if unreadable else record

    def _line(self, row: dict[str, Any]) -> str:
        envelope = {"url": EMBEDDINGS_URL, "body": row.get("body", {})} if self._embeds else {}
        return msgspec.json.encode(row | envelope).decode()

    def _request(self, columns: _Columns, document: Document | None) -> dict[str, Any]:
        if document and document.why_no_text and self._needs_text():
            raise Refusal(document.why_no_text)
        if lacking := self.lacking(columns):
            raise Refusal(cells.no_column(lacking[0], columns))
        # Such as a line of totals or of units, whose answer would be about nothing.
        if self._asked and not any(str(columns[name]).strip() for name in self._asked):
            raise Refusal(f"the row is empty in {cells.listed(self._asked)}")
        pieces = self._pieces(columns)
        texts = {role: "".join(its) for role, its in pieces.items()}
        for name in columns if WHOLE_ROW in self._variables else self._variables:
            starts = media_in(columns[name]) if _spellings(name, columns) else ()
            if any(start in text for start in starts for text in texts.values()):
                raise no_media(name)
        contents: dict[str, Any] = dict(texts)
        if self._images and len(pieces["user"]) > 1:
            held = {document.path: document.image} if document else {}
            contents["user"] = self._images.parts_of(pieces["user"], held)
        request: dict[str, Any] = (
            {"input": texts["user"]}
            if self._embeds
            else {"messages": [{"role": role, "content": its} for role, its in contents.items()]}
        )
        return request | {"shorten": self._spans(columns, texts)} if self._shorten else request

    def _needs_text(self) -> bool:
        return self._takes_row or bool(cells.spellings_of(TEXT, self.needed))

    def _pieces(self, columns: _Columns) -> dict[str, list[str]]:
        """By role."""
        values = {name: columns[name] for name in self._variables if _spellings(name, columns)}
        if self._picks_from_row or WHOLE_ROW not in values:
            values[WHOLE_ROW] = columns
        pieces = {role: rendered(each, values) for role, each in self._templates.items()}
        return {role: its for role, its in pieces.items() if any(its) or role == "user"}

    def _spans(self, columns: _Columns, texts: dict[str, str]) -> list[TextSpan]:
        """Where the column to shorten stands. Only the replica knows how much of it will fit."""
        (name,) = _spellings(self._shorten or "", columns)[:1]
        if not (isinstance(cell := columns[name], str) and (text := cell.strip())):
            return []
        marked = _Columns(columns | {name: cell.replace(text, f"{_START}{text}{_END}", 1)})
        spans = []
        for index, (whole, (shown,)) in enumerate(
            zip(texts.values(), self._pieces(marked).values(), strict=False)
        ):
            if _MARKED.sub(r"\1", shown) != whole:  # the template has taken the text apart
                continue
            for number, found in enumerate(_MARKED.finditer(shown)):
                spans.append((index, found.start() - 2 * number, found.end() - 2 * number - 2))
        return spans[:MAX_SPANS]


@functools.lru_cache(1)
def _prompter(*given: Any) -> Prompter:
    """Another process compiles the templates once, and not for each chunk of rows."""
    return Prompter(*given)


def _has_images(
    tree: nodes.Template, option: str, shorten: str | None, interface: Interface
) -> bool:
    try:
        if not bind_images(tree):
            return False
        if option != "prompt":
            raise ValueError(f"image() can only be in {interface.option('prompt')}")
        if shorten is not None:
            raise ValueError(f"image() cannot go with {interface.option('shorten')}")
    except ValueError as error:
        raise InvalidInput(f"{interface.option(option)} is not a valid template: {error}") from None
    return True
