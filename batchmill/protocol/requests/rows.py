"""Checking one input row: a line of a batch file, or a bare request body."""

from typing import Any

import msgspec
from msgspec import Raw, Struct

from batchmill.protocol.errors import Refusal, excerpt
from batchmill.protocol.requests import providers
from batchmill.protocol.requests.bad_fields import as_whole
from batchmill.protocol.requests.json_text import (
    decode_with_gaps,
    id_of_unread,
    json_of,
    without_surrogates,
)
from batchmill.protocol.requests.limits import check_json, detached
from batchmill.protocol.requests.pooling import embedding_body, rerank_body
from batchmill.protocol.requests.request import overlay, parse_request
from batchmill.protocol.requests.sdk_history import plain_history
from batchmill.protocol.requests.text_columns import read_nested_texts, with_text_columns_read
from batchmill.protocol.stored import RowKind

CHAT_URL = "/v1/chat/completions"
TEXT_URL = "/v1/completions"
RESPONSES_URL = "/v1/responses"
EMBEDDINGS_URL = "/v1/embeddings"
RERANK_URL = "/v1/rerank"
URLS = (CHAT_URL, TEXT_URL, RESPONSES_URL, EMBEDDINGS_URL, RERANK_URL)
_POOLING_BODIES = {EMBEDDINGS_URL: embedding_body, RERANK_URL: rerank_body}

_KINDS: dict[str | None, RowKind] = {EMBEDDINGS_URL: "embedding", RERANK_URL: "rerank"}
_OWN_KEYS = frozenset({"messages", "prompt", "prompt_token_ids", "input_ids", "body"})

_split_object = msgspec.json.Decoder(dict[str, Raw]).decode
_decode = msgspec.json.Decoder().decode
_ID_KEYS = ("custom_id", *providers.ID_KEYS)


class InputRow(Struct, frozen=True):
    """One line or record of an input, with its place."""

    value: Any
    line: int
    file: str = ""  # if the input has several
    refusal: Refusal | None = None  # what its reader found wrong
    types: bytes = b""  # the Arrow schema of its columns, if they have one
    exact: bytes = b""  # as in a `Row`


class ParsedRow(Struct):
    """What could be read of one input row. Its id and metadata survive a bad request."""

    custom_id: str | None = None
    metadata: bytes = b"null"
    body: bytes = b""
    model: str | None = None
    url: str | None = None  # the endpoint that the line names, or else the one that its body fits
    refusal: Refusal | None = None
    exact: bytes = b""

    @property
    def kind(self) -> RowKind:
        return _KINDS.get(self.url, "generation")


def parse_row(item: object, overrides: dict[str, Any]) -> ParsedRow | None:
    """Check one line of JSON or one mapping. A blank line gives None."""
    if isinstance(item, InputRow):
        found = parse_row(item.value, overrides)
        if item.refusal and found:
            found = ParsedRow(found.custom_id, found.metadata, url=found.url, refusal=item.refusal)
        if found and found.metadata != b"null":
            found.exact = item.exact
        return found
    try:
        if not (text := json_of(item)):
            return None
    except Refusal as refusal:
        return ParsedRow(id_of_unread(item, _ID_KEYS), refusal=detached(refusal))
    parsed = ParsedRow()
    try:
        body = overlay(_request_in(decode_with_gaps(_split_object, text)[0], parsed), overrides)
        if "messages" not in body and "choice" in (overrides.get("structured_outputs") or ()):
            body.pop("show_schema", None)  # `choices` sets it, and only a chat can be told them
        if parsed.url in _POOLING_BODIES:
            body = _POOLING_BODIES[parsed.url](body)
        else:
            _match_url(body, parsed)
            parse_request(body)
        parsed.model = body.get("model")
        parsed.body = msgspec.json.encode(body)
    except Refusal as refusal:
        parsed.refusal = detached(refusal)
    except (UnicodeError, msgspec.DecodeError) as error:
        if mended := without_surrogates(item):
            return parse_row(InputRow(mended[0], 0, refusal=mended[1]), overrides)
        cause = f"{error}; each line must hold one whole JSON object"
        if isinstance(error, UnicodeError):
            cause = "the text is not valid UTF-8; save the file as UTF-8"
        parsed.refusal = Refusal(cause, code="invalid_json_line")
    return parsed


def _request_in(fields: dict[str, Raw], parsed: ParsedRow) -> dict[str, Any]:
    """Move the row's id and metadata into `parsed`, and return its request."""
    wrapper = providers.wrapper_in(fields) if _OWN_KEYS.isdisjoint(fields) else None
    try:
        fields = with_text_columns_read(fields)
    finally:
        _take_metadata(fields, parsed)
        for name in _ID_KEYS if wrapper else ("custom_id",):
            if parsed.custom_id is None:
                parsed.custom_id = _take_id(fields, name)
    if wrapper:
        body = _translated(wrapper, fields, parsed)
    else:
        if "body" in fields:
            fields = with_text_columns_read(_open_envelope(fields, parsed))
            _take_metadata(fields, parsed)
        body = {name: _decode(value) for name, value in fields.items()}
        if parsed.url == RESPONSES_URL:
            body = providers.chat_body(body)
            check_json(msgspec.json.encode(body).decode())
    read_nested_texts(body)
    if isinstance(body.get("messages"), list):
        body["messages"] = plain_history(body["messages"])
    return body


def _translated(wrapper: str, fields: dict[str, Raw], parsed: ParsedRow) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    try:
        body = providers.translate(wrapper, fields, kept)
    finally:
        _add_metadata(kept, parsed)
    check_json(msgspec.json.encode(body).decode())
    return body


def _take_id(fields: dict[str, Raw], name: str) -> str | None:
    given = as_whole(_decode(fields.pop(name, b"null")))
    if given is not None and type(given) not in (str, int):
        raise Refusal(f"`{name}` must be a string", param=name)
    return None if given in (None, "") else str(given)


def _take_metadata(fields: dict[str, Raw], parsed: ParsedRow) -> None:
    if "metadata" not in fields:
        return
    metadata = bytes(fields.pop("metadata"))
    if _decode(metadata) is None:
        return
    if parsed.metadata != b"null":
        raise Refusal("`metadata` is both beside `body` and in it; keep one", param="metadata")
    # A line break in JSON can only be spacing, and it would split the row's line of output.
    parsed.metadata = metadata.translate(None, b"\r\n")


def _add_metadata(more: dict[str, Any], parsed: ParsedRow) -> None:
    if not more:
        return
    is_object = parsed.metadata.startswith(b"{")
    own = _split_object(parsed.metadata) if is_object else {}
    if clashes := own.keys() & more if is_object or parsed.metadata == b"null" else set(more):
        raise Refusal(
            f"`{excerpt(min(clashes))}` is kept in `metadata`, so that must be an object "
            "without this key",
            param="metadata",
        )
    parsed.metadata = msgspec.json.encode(own | more).translate(None, b"\r\n")


def _match_url(body: dict[str, Any], parsed: ParsedRow) -> None:
    if parsed.url == RESPONSES_URL:
        return
    fits = CHAT_URL if body.get("prompt") is None else TEXT_URL
    if parsed.url not in (None, fits):
        has = "has `prompt`" if fits == TEXT_URL else "has no `prompt`"
        raise Refusal(
            f"`url` is {parsed.url!r}, but the body {has}; {CHAT_URL!r} takes `messages`, and "
            f"{TEXT_URL!r} takes `prompt`",
            param="url",
        )
    parsed.url = fits


def _take_one_of(fields: dict[str, Raw], name: str, *allowed: str) -> str | None:
    given: str | None = _decode(fields.pop(name, b"null"))
    if given is None or given in allowed:
        return given
    for value in allowed:
        # Azure writes its URLs without the version.
        if str(given).lower() in (value.lower(), value.removeprefix("/v1")):
            return value
    choices = " or ".join(map(repr, allowed))
    raise Refusal(f"`{name}` must be {choices}, not {excerpt(repr(given))}", param=name)


def _open_envelope(fields: dict[str, Raw], parsed: ParsedRow) -> dict[str, Raw]:
    body = fields.pop("body")
    _take_one_of(fields, "method", "POST")
    parsed.url = _take_one_of(fields, "url", *URLS)
    for name in fields:
        raise Refusal(
            f"unknown field `{excerpt(name)}` beside `body`; request fields go in `body`, and "
            "your own data in `metadata`",
            param=name,
        )
    try:
        return _split_object(body)
    except msgspec.ValidationError as error:
        raise Refusal("`body` must be a JSON object", param="body") from error
