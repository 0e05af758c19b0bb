"""A file's text, in pieces of a bounded size."""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO

from batchmill.inputs.option_names import Interface
from batchmill.protocol import MAX_ROW_CHARACTERS

PIECE_CHARACTERS = 1 << 16
BYTE_ORDER_MARK = "\ufeff"

_UNDECODED = re.compile("[\udc80-\udcff]")


def pieces_of(stream: IO[bytes], encoding: str) -> tuple[str, Iterator[str]]:
    """The first line that is not blank, and all the text. A piece never runs past a line's end."""
    # Bytes that are not of the encoding pass as surrogates, so that their line can be named.
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    pieces = iter(lambda: text.readline(PIECE_CHARACTERS), "")
    blank_lines = 0
    for piece in pieces:
        if "\0" in piece[:8]:
            raise UnicodeError
        piece = piece.removeprefix(BYTE_ORDER_MARK)
        if start := piece.strip():
            return start, chain("\n" * blank_lines, [piece], pieces)
        blank_lines += piece.endswith("\n")
    return "", iter(())


def lines_of(pieces: Iterable[str]) -> Iterator[str]:
    """A line that is too long for a row is cut, but stays too long."""
    parts: list[str] = []
    for piece in pieces:
        if len(parts) * PIECE_CHARACTERS <= MAX_ROW_CHARACTERS + PIECE_CHARACTERS:
            parts.append(piece)
        if piece.endswith("\n"):
            yield "".join(parts)
            parts.clear()
    if parts:
        yield "".join(parts)


def is_undecoded(text: str) -> bool:
    return not text.isascii() and bool(_UNDECODED.search(text))


def not_encoded(encoding: str, interface: Interface) -> str:
    examples = " or ".join(interface.option("encoding", name) for name in ("cp1252", "utf-16"))
    return (
        f"the text is not valid {encoding.upper()}; save the file as UTF-8, or name its "
        f"encoding, as in {examples}"
    )
