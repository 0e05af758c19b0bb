"""Fields as other servers' scripts spell them, each rewritten as the one field that we read."""

from collections.abc import Callable
from typing import Any

from batchmill.protocol.errors import Refusal

Fields = dict[str, Any]

_MAX_BIAS = 100


def canonical(body: Fields) -> Fields:
    """The same request in our own fields. Raises `Refusal` if two spellings disagree."""
    if SPELLINGS.isdisjoint(body):
        return body
    body = _flat(body)
    for name, rewrite in _REWRITES.items():
        if name not in body:
            continue
        for own, value in rewrite(body.pop(name), body).items():
            if body.setdefault(own, value) != value:
                raise Refusal(f"`{name}` means `{own}`, which is set to another value", param=name)
    return body


def canonical_layers(under: Fields, over: Fields) -> tuple[Fields, Fields]:
    """Two bodies that are to be merged. A spelling in one can depend on fields of the other."""
    if SPELLINGS.isdisjoint(under) and SPELLINGS.isdisjoint(over):
        return under, over
    under, over = _flat(under), _flat(over)
    if "use_beam_search" in over:
        for name in under.keys() & {"use_beam_search", "best_of", "n"}:
            over.setdefault(name, under.pop(name))
    elif "use_beam_search" in under:
        under |= {name: over.pop(name) for name in over.keys() & {"best_of", "n"}}
    if "end_id" in over:
        over = {n: under[n] for n in ("stop_token_ids", "ignore_eos") if n in under} | over
    return canonical(under), canonical(over)


def _flat(body: Fields) -> Fields:
    body = {name: value for name, value in body.items() if value is not None}
    if not isinstance(extra := body.pop("extra_body", {}), dict) or extra.get("extra_body"):
        raise Refusal("`extra_body` must be an object of request fields", param="extra_body")
    if extra.get("metadata") is not None:
        raise Refusal("`metadata` belongs beside `extra_body`, not in it", param="extra_body")
    # As in OpenAI's SDK, these win.
    return body | {name: value for name, value in extra.items() if value is not None}


def _only_row(value: Any) -> Any:
    """TensorRT-LLM's tensors have a first dimension for the batch."""
    return value[0] if type(value) is list and len(value) == 1 and type(value[0]) is list else value


def _end_id(token: Any, body: Fields) -> Fields:
    if type(token) not in (int, float) or token % 1 or token < -1:
        raise Refusal("`end_id` must be a token id, or -1 for none", param="end_id")
    if token == -1:
        return {"ignore_eos": True}
    if not body.get("ignore_eos") and isinstance(others := body.get("stop_token_ids", []), list):
        body["stop_token_ids"] = [*others, int(token)]
    return {}


def _embedding_bias(given: Any, body: Fields) -> Fields:
    biases = _only_row(given)
    if not isinstance(biases, list) or not set(map(type, biases)) <= {int, float}:
        problem = "`embedding_bias` must be a list with a number for each token id"
        raise Refusal(problem, param="embedding_bias")
    held = {str(token): max(-_MAX_BIAS, min(b, _MAX_BIAS)) for token, b in enumerate(biases) if b}
    return {"logit_bias": held}


def _use_beam_search(wanted: Any, body: Fields) -> Fields:
    if wanted not in (True, False):
        raise Refusal("`use_beam_search` must be true or false", param="use_beam_search")
    if not wanted or ("beam_width" in body and "best_of" not in body):
        return {}
    width = body.pop("best_of", body.get("n", 1))
    return {"temperature": 0} if width == 1 else {"beam_width": width}


def _functions(functions: Any, body: Fields) -> Fields:
    if not isinstance(functions, list):
        raise Refusal("`functions` must be a list", param="functions")
    tools = [{"type": "function", "function": function} for function in functions]
    return {"tools": tools, "parallel_tool_calls": False, "return_function_call": True}


def _function_call(choice: Any, body: Fields) -> Fields:
    is_named = isinstance(choice, dict)
    return {"tool_choice": {"type": "function", "function": choice} if is_named else choice}


def _guided(kind: str) -> Callable[[Any, Fields], Fields]:
    return lambda value, body: {"structured_outputs": {kind: value}}


_REWRITES: dict[str, Callable[[Any, Fields], Fields]] = {
    "input_ids": lambda ids, body: {"prompt_token_ids": _only_row(ids)},
    "min_length": lambda count, body: {"min_tokens": count},
    "end_id": _end_id,
    "embedding_bias": _embedding_bias,
    "use_beam_search": _use_beam_search,
    "functions": _functions,
    "function_call": _function_call,
    "guided_decoding": lambda wanted, body: {"structured_outputs": wanted},
    **{f"guided_{kind}": _guided(kind) for kind in ("json", "regex", "choice", "grammar")},
}
SPELLINGS = frozenset({"extra_body", *_REWRITES})
