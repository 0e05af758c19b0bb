"""Reads a model folder's metadata: its tokens, its chat template and the ids that it declares."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from batchmill.protocol import ServiceError

_CONFIGS = ("config.json", "generation_config.json", "genai_config.json")
_NAMERS = ("tokenizer_config.json", "special_tokens_map.json")
_OTHERS = ("tokenizer.json", "added_tokens.json", "vocab.json", "chat_template.json")
# Sections of config.json whose ids belong to another vocabulary than the language model's.
_FOREIGN = ("vision", "visual", "image", "video", "audio", "speech", "talker", "code", "encoder")


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ServiceError(f"{file} cannot be read: {error}") from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise ServiceError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ServiceError(f"{file} does not hold a JSON object")
    return value


def is_for_pooling(folder: Path) -> bool:
    """Whether a model's files say that it embeds or scores text. vLLM has the last word."""
    config = read_json(file) if (file := folder / "config.json").exists() else {}
    classifies = "ForSequenceClassification" in str(config.get("architectures"))
    return classifies or (folder / "modules.json").exists()


class ModelFiles:
    """The facts as the files state them. Whatever is doubtful is left out, with a warning."""

    def __init__(self, folder: Path, tokenizer_folder: Path | None = None) -> None:
        self.folder = folder
        self.tokenizer_folder = tokenizer_folder or folder
        self.warnings: list[str] = []
        paths = [folder / name for name in _CONFIGS]
        paths += [self.tokenizer_folder / name for name in (*_NAMERS, *_OTHERS)]
        self._json = {path.name: read_json(path) for path in paths if path.exists()}
        if not self._json:
            raise ServiceError(f"{folder} has no config.json and no tokenizer files")

        self.special: set[str] = set()
        self.named: dict[str, str] = {}  # such as "eos_token": its spelling
        self.eos_spellings: dict[str, str] = {}  # a spelling: the file that calls it EOS
        claims: dict[str, dict[int, str]] = defaultdict(dict)
        self._words: dict[str, int] = {}
        for name, content in self._json.items():
            try:
                for text, token_id, special in self._read_tokens(name, content):
                    if not isinstance(text, str) or type(token_id) is not int:
                        raise TypeError(f"the token {text!r} has the id {token_id!r}")
                    claims[text].setdefault(token_id, name)
                    if special:
                        self.special.add(text)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ServiceError(
                    f"{self.tokenizer_folder / name} is malformed: {error!r}"
                ) from None
        self.vocab_size = self._vocab_size(claims)
        self.added = set(claims) | self.special  # spellings that are one token wherever they stand
        self._doubts = self._find_doubts(claims)
        self._ids = {text: next(iter(ids)) for text, ids in claims.items()}

    @property
    def is_for_pooling(self) -> bool:
        return is_for_pooling(self.folder)

    @property
    def architectures(self) -> list[str]:
        named = self._json.get("config.json", {}).get("architectures")
        return [*map(str, named)] if isinstance(named, list) else []

    @property
    def context(self) -> int | None:
        lengths = _values(self._json.get("config.json", {}), "max_position_embeddings")
        return max((length for length in lengths if type(length) is int), default=None)

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self._json.get("config.json", {})

    def id_of(self, text: str) -> int | None:
        """The id of a token, unless it is unknown or in doubt."""
        if text in self._doubts:
            self.warn(f"the id of {text} is left out: {self._doubts[text]}")
            return None
        return self._ids.get(text, self._words.get(text))

    def spelling_of(self, token_id: int) -> str | None:
        text = self._spellings.get(token_id)
        return None if text in self._doubts else text

    @cached_property
    def _spellings(self) -> dict[int, str]:
        return {known: text for each in (self._words, self._ids) for text, known in each.items()}

    def token_ids(self) -> dict[str, int]:
        """Every added token whose id is beyond doubt."""
        return {text: known for text, known in self._ids.items() if text not in self._doubts}

    def lists(self, text: str) -> bool:
        """Whether any file gives this spelling an id."""
        return text in self._ids or text in self._words

    def declared(
        self, key: str, *, within: tuple[str, ...] = _CONFIGS, warn: bool = True
    ) -> Iterator[tuple[int, str]]:
        """The ids under a key such as `eos_token_id`, at any depth, each with its file."""
        for name in within:
            for value in _values(self._json.get(name, {}), key):
                for token_id in value if isinstance(value, list) else [value]:
                    if type(token_id) is int and self.in_vocabulary(token_id):
                        yield token_id, name
                    elif warn:
                        self.warn(f"{name}: {key} {token_id!r} is left out: not in the vocabulary")

    def in_vocabulary(self, token_id: int) -> bool:
        return token_id >= 0 and (self.vocab_size is None or token_id < self.vocab_size)

    def templates(self) -> tuple[dict[str, str], str]:
        """The chat templates by name, and the file that holds them."""
        if (file := self.tokenizer_folder / "chat_template.jinja").exists():
            others = sorted(file.parent.glob("additional_chat_templates/*.jinja"))
            return {f.stem: read_text(f) for f in others} | {"default": read_text(file)}, file.name
        for name in ("tokenizer_config.json", "chat_template.json"):
            match self._json.get(name, {}).get("chat_template"):
                case None | "":
                    continue
                case str(text):
                    return {"default": text}, name
                case list(items) if all(_is_named_template(item) for item in items):
                    return {item["name"]: item["template"] for item in items}, name
                case _:
                    raise ServiceError(
                        f"{self.tokenizer_folder / name} has a malformed `chat_template`"
                    )
        return {}, ""

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def _read_tokens(self, name: str, content: dict[str, Any]) -> Iterator[tuple[Any, Any, bool]]:
        if name == "added_tokens.json":
            yield from ((text, token_id, False) for text, token_id in content.items())
        elif name == "vocab.json":
            self._words = self._words or content
        elif name == "tokenizer.json":
            words = content.get("model", {}).get("vocab", {})
            if isinstance(words, list):  # a unigram model lists pieces with their scores
                words = {piece: index for index, (piece, _) in enumerate(words)}
            self._words = words
            for token in content.get("added_tokens") or []:
                yield token["content"], token["id"], token.get("special", False)
        elif name in _NAMERS:
            for key, token in (content.get("added_tokens_decoder") or {}).items():
                yield token["content"], int(key), token.get("special", False)
            self._read_names(name, content)

    def _read_names(self, name: str, content: dict[str, Any]) -> None:
        entries = dict(content)
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = content.get(key) or []
            if isinstance(extra, dict):
                entries |= extra
            else:
                self.special.update(filter(None, map(_spelling, extra)))
        for key, value in entries.items():
            if key.endswith("_token") and (text := _spelling(value)):
                self.named.setdefault(key, text)
                self.special.add(text)
                if key == "eos_token":
                    self.eos_spellings.setdefault(text, name)

    def _vocab_size(self, claims: dict[str, dict[int, str]]) -> int | None:
        for name in _CONFIGS:
            sizes = [v for v in _values(self._json.get(name, {}), "vocab_size") if type(v) is int]
            if sizes:
                return max(sizes)
        if self._words:
            return max(len(self._words), *(i + 1 for ids in claims.values() for i in ids), 0)
        return None

    def _find_doubts(self, claims: dict[str, dict[int, str]]) -> dict[str, str]:
        owners: dict[int, list[str]] = defaultdict(list)
        for text, ids in claims.items():
            for token_id, name in ids.items():
                owners[token_id].append(f"{text} in {name}")
        doubts = {}
        for text, ids in claims.items():
            token_id = next(iter(ids))
            if len(ids) > 1:
                doubts[text] = "it is " + " and ".join(f"{i} in {name}" for i, name in ids.items())
            elif len(owners[token_id]) > 1:
                doubts[text] = f"{token_id} is " + " and ".join(owners[token_id])
            elif not self.in_vocabulary(token_id):
                doubts[text] = f"{token_id} in {ids[token_id]} is outside the vocabulary"
        return doubts


def _spelling(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _is_named_template(item: object) -> bool:
    return isinstance(item, dict) and all(
        isinstance(item.get(key), str) for key in ("name", "template")
    )


def _values(section: dict[str, Any], key: str) -> Iterator[Any]:
    if section.get(key) is not None:
        yield section[key]
    for name, inner in section.items():
        if isinstance(inner, dict) and not name.startswith(_FOREIGN):
            yield from _values(inner, key)
