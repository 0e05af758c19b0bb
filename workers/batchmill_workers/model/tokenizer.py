"""Text to token ids and back, keeping apart a token and text that only spells it."""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Callable
from typing import Any

import tokenizers
from tokenizers import normalizers

from batchmill.protocol import ServiceError
from batchmill_workers.model.model import Model
from batchmill_workers.model.pieces import PieceCache
from batchmill_workers.text import ESCAPE, PIECE, Spellings

# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTES = {chr(b): b for b in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_OTHERS)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

_CUT_TOKENS = 128  # more than a cut through a word, a token or an escape can add


class Tokenizer:
    def __init__(self, model: Model, loaded: Any = None) -> None:
        """`loaded` is the engine's own tokenizer, if it has one."""
        folder, markup = model.files.tokenizer_folder, model.markup
        self._added = _added_to(loaded)
        self._python = None  # one that the model brings as code has no compiled form
        if loaded is None:
            try:
                self._compiled = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
            except Exception as error:  # the library raises nothing more specific
                raise ServiceError(f"{folder / 'tokenizer.json'} cannot load: {error}") from None
        elif hasattr(loaded, "backend_tokenizer"):
            self._compiled = tokenizers.Tokenizer.from_str(loaded.backend_tokenizer.to_str())
        else:
            self._python = loaded
        if self._python is None:
            self._compiled.no_truncation()
            self._compiled.no_padding()
            self._escaped = _escape_aware(self._compiled, markup)
            self._pieces = PieceCache(self._compiled)
        self.size = 1 + max((self._python or self._compiled).get_vocab().values())  # above any id
        encoded = {text: self.encode(text) for text in markup.all & model.files.added}
        self._markup_ids = {ids[0] for ids in encoded.values() if len(ids) == 1}
        self._tokens = Spellings(text for text, ids in encoded.items() if len(ids) == 1)
        self._not_delimiters = Spellings(self._tokens.all - model.delimiters)
        plain = self.encode("a")
        whole: Any = (self._python or self._compiled).encode("a", add_special_tokens=True)
        whole = whole.ids if self._python is None else whole
        # What the tokenizer puts before a document, such as BOS.
        self.opening: list[int] = [*itertools.takewhile(lambda token: token not in plain, whole)]
        self.closing: list[int] = whole[len(self.opening) + len(plain) :]  # such as BERT's [SEP]
        self.token_bytes = functools.cache(self._find_bytes)
        self._anchor = plain[-1:]
        self._anchor_length = len(self.document(self._anchor))

    def is_still(self, loaded: Any) -> bool:
        """A model's image processor can add tokens to the engine's tokenizer."""
        return self._added == _added_to(loaded)

    def encode(self, text: str) -> list[int]:
        if self._python is not None:
            pieces = (self._python.encode(p, add_special_tokens=False) for p in text.split(ESCAPE))
            return list(itertools.chain.from_iterable(pieces))
        if ESCAPE not in text:
            return self._pieces.encode([text])[0]
        return list(self._escaped.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_all(self, texts: list[str]) -> list[list[int]]:
        """It uses every core, and lets other threads run."""
        if self._python is not None:
            return [*map(self.encode, texts)]
        plain = iter(self._pieces.encode([text for text in texts if ESCAPE not in text]))
        return [self.encode(text) if ESCAPE in text else next(plain) for text in texts]

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Reads only as far as it must. Encoding takes 200 bytes of memory for each character."""
        count = 0
        for start in range(0, len(text), PIECE):
            count += len(self.encode(text[start : start + PIECE])) - _CUT_TOKENS
            if count > tokens:
                return True
        return False

    def decode(self, ids: list[int]) -> str:
        """The text as it continues other text: a decoder may drop a space at the very start."""
        return self.document(self._anchor + ids)[self._anchor_length :]

    def document(self, ids: list[int]) -> str:
        """The text as it stands on its own."""
        return str((self._python or self._compiled).decode(ids, skip_special_tokens=False))

    def decode_escaped(
        self, ids: list[int], guided: bool = False
    ) -> tuple[str, Callable[[int], int]]:
        """The text with its look-alikes escaped, and how many tokens come before an offset.

        A grammar takes a delimiter by its spelling, so in text that one `guided`, so must we.
        """
        guard = self._not_delimiters if guided else self._tokens
        pieces, counts, length, start = [], {0: 0}, 0, 0
        marks = [at for at, token in enumerate(ids) if token in self._markup_ids]
        for end in sorted({*marks, *(at + 1 for at in marks), len(ids)} - {0}):
            piece = self.decode(ids[start:end])
            pieces.append(piece if ids[start] in self._markup_ids else guard.escape(piece))
            length += len(pieces[-1])
            counts[length] = start = end

        text, known = "".join(pieces), [*counts]

        def tokens_before(offset: int) -> int:
            """It reads on from the nearest known place, so that many calls read the text once."""
            at = known[bisect.bisect_right(known, offset) - 1]
            first, reach = counts[at], 1
            if at == offset:
                return first

            def read(count: int) -> str:
                return self.decode_escaped(ids[first : first + count], guided)[0]

            while first + reach < len(ids) and at + len(read(reach)) < offset:
                reach *= 2
            counted = range(min(reach, len(ids) - first))
            count = bisect.bisect_left(counted, offset - at, key=lambda count: len(read(count)))
            piece = read(count)
            for _ in range(3):  # the first bytes of a character are as long as all of it
                if piece.endswith("\ufffd") and not text.startswith(piece, at):
                    piece = read(count := count + 1)
            end = at + len(piece)
            cuts = piece.endswith("\ufffd") or text.startswith(ESCAPE, end)
            if not cuts and text.startswith(piece, at):
                bisect.insort(known, end)
                counts[end] = first + count
            return first + count

        return text, tokens_before

    def name_of(self, token: int) -> str:
        """As the vocabulary writes it."""
        name = self._python.convert_ids_to_tokens if self._python else self._compiled.id_to_token
        return str(name(token) or "")

    def without_loose_bytes(self, ids: list[int]) -> list[int]:
        """A run of byte tokens is decoded as one, so a bad last byte would spoil all of it."""
        end = len(ids)
        while end and _BYTE_TOKEN.fullmatch(self.name_of(ids[end - 1])):
            end -= 1
        return ids[:end]

    def _find_bytes(self, token: int) -> bytes:
        """A token's own bytes, which may be only part of a character."""
        text = self.decode([token])
        if "\ufffd" in text and self._python is None:
            piece = self._compiled.id_to_token(token) or text
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(character in _BYTES for character in piece):
                return bytes(_BYTES[character] for character in piece)
        return text.encode()


def _added_to(loaded: Any) -> dict[int, str]:
    return {id: str(token) for id, token in getattr(loaded, "added_tokens_decoder", {}).items()}


def _escape_aware(compiled: Any, markup: Spellings) -> Any:
    """A tokenizer that removes escapes after it has picked out the added tokens."""
    added = compiled.get_added_tokens_decoder().values()
    if any(token.normalized and token.content in markup.all for token in added):
        # Such tokens are picked out after normalizing, when the escapes are already gone.
        state = json.loads(compiled.to_str())
        for token in state["added_tokens"]:
            token["normalized"] = token["normalized"] and token["content"] not in markup.all
        compiled = tokenizers.Tokenizer.from_str(json.dumps(state))
    steps = [normalizers.Replace(ESCAPE, ""), compiled.normalizer]
    compiled.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return compiled
