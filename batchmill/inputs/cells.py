"""Cells as JSON values and as text, and the names of their columns."""

import base64
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

MAX_COLUMNS = 100_000
_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")


class Spelled(float):
    """A JSON number that prints as it was typed, so that 1.10 does not become 1.1."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


decode = msgspec.json.Decoder(float_hook=Spelled).decode


def plain(value: Any) -> Any:
    """A cell of Parquet or of a program as a JSON value. Raises TypeError if it has none."""
    if isinstance(value, Enum):
        return plain(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else str(value) if math.isinf(value) else float(value)
    if isinstance(value, Mapping):
        return {text_of(plain(name)): plain(cell) for name, cell in value.items()}
    if isinstance(value, list | tuple):
        return [plain(cell) for cell in value]
    if isinstance(value, bytes | bytearray | memoryview):  # as Spark and psycopg give them
        try:
            return str(value, "utf-8")  # some writers of Parquet do not mark their text as such
        except UnicodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat() if value == value else None  # pandas has a NaN for times
    if isinstance(value, Decimal):
        return format(value, "f")
    if isinstance(value, timedelta | UUID | PurePath):
        return str(value)
    if hasattr(value, "tolist"):
        return plain(_of_numpy(value))
    library, name = type(value).__module__.partition(".")[0], type(value).__name__
    if library == "pandas" and name in ("NAType", "Period", "Interval"):
        return None if name == "NAType" else str(value)
    if library == "PIL" and hasattr(value, "save"):
        return _of_pillow(value)
    raise TypeError(f"a {name} is not a JSON value")


def _of_pillow(image: Any) -> Any:
    """As the bytes of a file would be. A photograph is too large for a row as a PNG."""
    if image.mode[0] in "IF" and image.mode not in _PNG_MODES:  # `convert` would clip it to white
        return {"error": f"its mode {image.mode} has no set range; scale it to 8 bits"}
    file = io.BytesIO()
    try:
        if image.format in ("JPEG", "MPO"):
            image.save(file, "JPEG", quality=95, exif=image.getexif())
        else:
            fitting = image if image.mode in _PNG_MODES else image.convert("RGB")
            fitting.save(file, "PNG", exif=image.getexif())
    except Exception as error:  # Pillow decodes only now, and each format has errors of its own
        return {"error": str(error) or "its file was closed before it was loaded"}
    return plain(file.getvalue())


def _of_numpy(value: Any) -> Any:
    """`tolist` makes a time a count of nanoseconds, and invents digits for a float32."""
    kind = getattr(value, "dtype", None)
    letter = getattr(kind, "kind", "")
    if not (letter in ("m", "M") or (letter == "f" and kind.itemsize != 8)):  # type: ignore[union-attr]
        return value.tolist()
    if value.ndim:
        return list(value)
    if letter == "f":
        return float(str(value))
    if not isinstance(found := value.tolist(), int):
        return found
    coarser = value.astype(f"{letter}8[us]")
    return (
        coarser.tolist()
        if coarser == value and not isinstance(coarser.tolist(), int)
        else str(value)
    )


def each(cells: Iterable[Any], convert: Callable[[Any], Any]) -> list[Any]:
    return [None if cell is None else convert(cell) for cell in cells]


def text_of(cell: object) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str | Spelled):
        return str(cell)
    if not isinstance(cell, int | float | list | tuple | dict):  # such as a program's datetime
        return text_of(plain(cell))
    return json.dumps(cell, ensure_ascii=False, default=plain)


def folded(name: str) -> str:
    """A name without its letter case, and with `_` for spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name.strip().casefold()))


def spellings_of(name: str, columns: Iterable[str]) -> list[str]:
    """The columns that `name` may mean: those of exactly that name, if there are any."""
    columns = list(columns)
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if folded(column) == folded(name)]


def distinct(header: list[str], needed: Iterable[str]) -> list[str]:
    """A name of its own for each column. One that the rows need must have one already."""
    for name in needed:
        if len(found := spellings_of(name, header)) > 1:
            raise ValueError(ambiguous(name, found))
    given = set(header)
    names: dict[str, None] = {}
    for number, name in enumerate(header, start=1):
        if not name or name in names:
            name = f"{name or 'column'}_{number}"
            while name in given or name in names:
                name += "_"
        names[name] = None
    return list(names)


def no_column(name: str, columns: Iterable[str]) -> str:
    return f"there is no column `{name}`; the columns are {listed(columns)}"


def ambiguous(name: str, found: list[str]) -> str:
    return f"`{name}` could be any of the columns {listed(found)}; rename all but one"


def listed(columns: Iterable[str]) -> str:
    names = list(columns)
    shown = ", ".join(repr(name[:80]) for name in names[:50])
    return shown + (f" and {len(names) - 50} more" if len(names) > 50 else "")
