"""Where a template runs, and how it prints a cell. A cell is never evaluated."""

import io
import json
import re
from collections.abc import Mapping
from typing import Any

import jinja2
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchmill.inputs import cells
from batchmill.inputs.images import MEDIA, ImageCell, image_cell
from batchmill.protocol import Refusal, check_counts, excerpt

_MEDIA_PATH = re.compile(
    r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif|wav|flac|ogg|mp[34])$", re.IGNORECASE
)


class _Missing(jinja2.StrictUndefined):
    """Jinja's own message would name a class of ours."""

    __slots__ = ()

    def __init__(
        self, hint: str | None = None, obj: Any = None, name: Any = None, **more: Any
    ) -> None:
        if hint is None and isinstance(obj, Mapping):
            hint = f"there is no field `{excerpt(str(name))}`; the fields are {cells.listed(obj)}"
        elif hint is None and obj is not None:
            hint = f"there is no `{excerpt(str(name))}` in {excerpt(_as_json(obj), 60)}"
        elif hint is None:
            hint = f"there is no `{excerpt(str(name))}`"
        super().__init__(hint, obj, name, **more)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*"})
    image = staticmethod(image_cell)  # as a global, it would hide a column of that name

    def __init__(self) -> None:
        super().__init__(undefined=_Missing, keep_trailing_newline=True, finalize=_printed)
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


def rendered(template: jinja2.Template, values: dict[str, Any]) -> list[str]:
    """Its text, or with images, the texts around them and each `ImageCell` in its place.

    Raises `Refusal`. A loop over a row's list can write far more than the row holds.
    """
    pieces: list[str] = []
    text = io.StringIO()
    characters = 0
    try:
        for count, piece in enumerate(template.generate(values)):
            characters += len(piece)
            check_counts(characters, values=count, objects=len(pieces))
            if isinstance(piece, ImageCell):
                pieces += [text.getvalue(), piece]
                text = io.StringIO()
            else:
                text.write(piece)
    except Refusal:
        raise
    except Exception as error:  # a template can raise whatever its operators do
        cause = excerpt(str(error) or type(error).__name__, 300)
        cause = re.sub(r"\b_(?:Columns|Filled)\b", "dict", cause).replace("'Spelled'", "'float'")
        raise Refusal(f"the template fails on this row: {cause}") from None
    return [*pieces, text.getvalue()]


def media_in(value: object) -> list[str]:
    """The start of each image or recording within a cell, as a template would print it."""
    if isinstance(value, str):
        return [value[:64]] if MEDIA.fullmatch(value) else []
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [
            start
            for part in parts
            if isinstance(part, str | dict | list)
            for start in media_in(part)
        ]
    return []


def no_media(column: str = "") -> Refusal:
    what = f"the column `{excerpt(column)}` holds" if column else "the template prints"
    return Refusal(
        f"{what} an image or another file, which as text means nothing; to show an image to the"
        " model, write {{ image(" + (column if column.isidentifier() else "COLUMN") + ") }}",
        code="unsupported_parameter",
    )


def _printed(value: object) -> str:
    if isinstance(value, jinja2.Undefined | ImageCell):
        return str(value)
    if callable(value):  # `{{ order.items }}`, where the order has none
        raise ValueError(f"there is no field `{getattr(value, '__name__', '')}`")
    if _is_file(value):
        raise no_media()
    return cells.text_of(value)


def _is_file(value: Any) -> bool:
    """Hugging Face keeps an image as its bytes and its path, and may have only the path."""
    if isinstance(value, list):
        return any(map(_is_file, value[:1]))
    if not (isinstance(value, dict) and value.keys() <= {"bytes", "path"}):
        return False
    try:
        return value["bytes"] is None and bool(_MEDIA_PATH.search(str(value["path"])))
    except KeyError:
        return False


def _as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_printed)
