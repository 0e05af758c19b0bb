"""Tokenizing and detokenizing, in the shapes of vLLM's server. The preflight child runs these.

Each takes a request's JSON and gives its reply's, so the API decodes and encodes neither.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from batchmill.protocol import Refusal, Row, RowError, check_json, parse_row
from batchmill_router.intake.preflight import error_of

if TYPE_CHECKING:
    from batchmill_workers.prompt import Planner

MAX_REPLY_BYTES = 32 << 20

TokenWork = Callable[[str, "Planner"], dict[str, Any]]


class TokenStrings(Struct, frozen=True):
    return_token_strs: bool | None = None


class DetokenizeRequest(Struct, frozen=True, forbid_unknown_fields=True):
    tokens: list[Annotated[int, Meta(ge=0)]]
    model: str | None = None


def reply_to(work: TokenWork, text: str, planner: "Planner") -> bytes | RowError:
    try:
        check_json(text)
        if len(reply := msgspec.json.encode(work(text, planner))) > MAX_REPLY_BYTES:
            raise _too_large()
    except Refusal as refusal:
        return error_of(refusal)
    except msgspec.DecodeError as error:
        return error_of(Refusal(str(error).replace("`$.", "`")))
    return reply


def tokenize(text: str, planner: "Planner") -> dict[str, Any]:
    fields = msgspec.json.decode(text, type=dict[str, Raw])
    fields.pop("return_token_strs", None)
    parsed = parse_row(msgspec.json.encode({"body": fields}).decode(), {})
    assert parsed
    if parsed.refusal:
        raise parsed.refusal
    tokens = planner.tokens_of(Row(0, 1, "", parsed.body))
    is_named = msgspec.json.decode(text, type=TokenStrings).return_token_strs
    return {
        "count": len(tokens),
        "max_model_len": planner.info.max_model_len,
        "tokens": tokens,
        "token_strs": list(map(planner.tokenizer.name_of, tokens)) if is_named else None,
    }


def detokenize(text: str, planner: "Planner") -> dict[str, Any]:
    tokens, size = msgspec.json.decode(text, type=DetokenizeRequest).tokens, planner.info.vocab_size
    if (highest := max(tokens, default=0)) >= size:
        message = f"`tokens`: {highest} is outside the vocabulary of {size} tokens"
        raise Refusal(message, param="tokens")
    if sum(map(len, map(planner.tokenizer.token_bytes, tokens))) > MAX_REPLY_BYTES:
        raise _too_large()
    return {"prompt": planner.tokenizer.document(tokens)}


def _too_large() -> Refusal:
    return Refusal(f"the reply would be over {MAX_REPLY_BYTES:,} bytes; send less", status=413)
