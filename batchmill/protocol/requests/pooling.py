"""Requests for embeddings and for rerank, which pooling models answer."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests import bad_fields
from batchmill.protocol.requests.messages import Name
from batchmill.protocol.requests.spans import TextSpans, check_spans
from batchmill.protocol.stored import RowKind

MAX_INPUTS = 2048  # in one row, as OpenAI has it

Text = Annotated[str, Meta(min_length=1)]
TokenIds = Annotated[list[Annotated[int, Meta(ge=0, lt=2**31)]], Meta(min_length=1)]
_Inputs = Annotated[list[Text | TokenIds], Meta(min_length=1, max_length=MAX_INPUTS)]
_Documents = Annotated[list[str], Meta(min_length=1, max_length=MAX_INPUTS)]
_Length = Annotated[int, Meta(ge=-1, lt=2**31)]


class EmbeddingRequest(Struct, frozen=True, forbid_unknown_fields=True):
    input: _Inputs
    model: Name | None = None
    input_type: Name | None = None
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    encoding_format: Literal["float", "base64"] = "float"
    truncate_prompt_tokens: _Length | None = None
    shorten: TextSpans | None = None
    cache_salt: Name | None = None


class RerankRequest(Struct, frozen=True, forbid_unknown_fields=True):
    documents: _Documents
    query: Text
    model: Name | None = None
    top_n: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    truncate_prompt_tokens: _Length | None = None
    cache_salt: Name | None = None


PoolingRequest = EmbeddingRequest | RerankRequest
R = TypeVar("R", EmbeddingRequest, RerankRequest)

POOLING_SETTINGS = frozenset({"input_type", "dimensions", "encoding_format", "top_n"})


class _Listed(Struct):
    input: list[msgspec.Raw] = []
    documents: list[msgspec.Raw] = []


def count_inputs(body: bytes) -> int:
    listed = msgspec.json.decode(body, type=_Listed)
    return len(listed.input or listed.documents)


def embedding_body(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields as they are stored, or a `Refusal`."""
    given = fields.get("input")
    is_one = not isinstance(given, list) or (bool(given) and type(given[0]) is int)
    return _checked("input", [given] if is_one else given, fields, EmbeddingRequest)


def rerank_body(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields as they are stored, or a `Refusal`."""
    given = fields.get("documents")
    listed = given if isinstance(given, list) else [given]
    return _checked("documents", listed, fields, RerankRequest)


def pooling_request(kind: RowKind, fields: dict[str, Any]) -> PoolingRequest:
    return (
        _convert(fields, RerankRequest) if kind == "rerank" else _convert(fields, EmbeddingRequest)
    )


def check_pooling_settings(settings: dict[str, Any]) -> None:
    of_rerank = {name: settings[name] for name in settings.keys() & {"top_n"}}
    of_embedding = {name: settings[name] for name in settings.keys() - of_rerank.keys()}
    _convert({"input": ["text"]} | of_embedding, EmbeddingRequest)
    _convert({"documents": ["text"], "query": "text"} | of_rerank, RerankRequest)


def _checked(name: str, items: Any, fields: dict[str, Any], kind: type[R]) -> dict[str, Any]:
    body = {name: None} | fields | {name: None if fields.get(name) is None else items}
    _convert(body, kind)
    return body


def _convert(body: dict[str, Any], kind: type[R]) -> R:
    fields, known = {}, kind.__struct_fields__
    for name, value in body.items():
        if value is None or name in bad_fields.IGNORED:
            continue
        if name not in known:
            what = "embeddings" if kind is EmbeddingRequest else "rerank"
            raise Refusal(f"for {what}: {bad_fields.unknown(name, frozenset(known))}", param=name)
        fields[name] = bad_fields.as_whole(value)
    for name in known[: len(known) - len(kind.__struct_defaults__)]:
        if name not in fields:
            raise Refusal(f"`{name}` is missing", param=name)
    try:
        request = msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise bad_fields.explain(error, frozenset()) from None
    if isinstance(request, EmbeddingRequest):
        check_spans(request.shorten or (), request.input)
    return request
