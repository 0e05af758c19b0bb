"""Tokenizes a piece of prompt that many rows share, such as a system message, only once.

A tokenizer first cuts a text at its added tokens, and then reads each part alone. So a text that is
cut just before such a token gives the same ids, piece by piece, as it does whole.
"""

from collections.abc import Iterable
from functools import reduce
from itertools import pairwise
from operator import iadd
from typing import Any

from batchmill_workers.text import PIECE, Spellings

KEPT_CHARACTERS = 1 << 20  # in each of two generations
_OVERHEAD = 64  # what keeping a piece costs, in characters


def safe_cuts(added: Iterable[Any]) -> set[str]:
    """The added tokens whose match cannot depend on the text before them."""
    tokens = list(added)
    inner = {character for token in tokens for character in token.content[1:]}
    fussy = [t.content for t in tokens if t.lstrip or t.single_word or t.normalized]
    starts_of_fussy = {text[:end] for text in fussy for end in range(1, len(text) + 1)}
    return {
        text
        for text in (token.content for token in tokens)
        if text not in starts_of_fussy
        and not (text[0] in inner or text[0].isalnum() or text[0].isspace() or text[0] == "_")
    }


class PieceCache:
    """Threads can share it: at worst, a piece is tokenized twice."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._cuts = Spellings(safe_cuts(compiled.get_added_tokens_decoder().values())).pattern
        self._recent: dict[str, list[int]] = {}
        self._older: dict[str, list[int]] = {}
        self._size = 0

    def encode(self, texts: list[str]) -> list[list[int]]:
        cut = [*map(self._pieces_of, texts)]
        recent, older = self._recent, self._older
        known = {piece: recent.get(piece) or older.get(piece) for its in cut for piece in its}
        if new := [piece for piece, ids in known.items() if ids is None]:
            # Only the call for batches lets other threads run meanwhile.
            encoded = self._compiled.encode_batch_fast(new, add_special_tokens=False)
            known.update(zip(new, [each.ids for each in encoded], strict=True))
        for piece, ids in known.items():
            if ids and piece not in recent and len(piece) < KEPT_CHARACTERS // 2:
                recent[piece] = ids
                self._size += len(piece) + _OVERHEAD
        if self._size > KEPT_CHARACTERS:
            self._older, self._recent, self._size = recent, {}, 0
        return [reduce(iadd, [known[piece] for piece in its], []) for its in cut]

    def _pieces_of(self, text: str) -> list[str]:
        starts = [
            found.start()
            for start in range(0, len(text), PIECE)
            for found in self._cuts.finditer(text, start, start + PIECE)
        ]
        return [text[start:end] for start, end in pairwise([0, *starts, len(text)]) if end]
