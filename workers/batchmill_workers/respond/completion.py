"""Writes a row's generations out as OpenAI's chat.completion or text_completion."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from batchmill.protocol import ChatRequest, Completion, RawChoice, Usage, echo_of, lowest_confidence
from batchmill.store import Opened
from batchmill_workers.finish import Finished, finish, finishing_budget
from batchmill_workers.limits import Budget
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt import Plan, call_id, closed_names
from batchmill_workers.respond import logprobs
from batchmill_workers.respond.generation import Generation
from batchmill_workers.respond.stop_checker import floor_of
from batchmill_workers.text import unescape
from batchmill_workers.toolcalls import Call


def opened_for(request: ChatRequest, fingerprint: str) -> Opened:
    id = f"{'cmpl' if request.is_completion else 'chatcmpl'}-{secrets.token_hex(12)}"
    return Opened(id, int(time.time()), request.model, fingerprint)


def message_of(
    model: Model, request: ChatRequest, finished: Finished, unique: str | None = None
) -> dict[str, Any]:
    calls = calls_of(model, request, finished.calls, unique or secrets.token_hex())
    message = {
        "role": "assistant",
        "content": finished.content,
        "reasoning": finished.reasoning,
        "refusal": None,
        "tool_calls": calls,
    }
    if request.return_function_call:
        return message | {"function_call": calls[0]["function"] if calls else None}
    return message


def calls_of(
    model: Model, request: ChatRequest, calls: list[Call], unique: str
) -> list[dict[str, Any]]:
    """Their ids follow from `unique`, so that a stream and its result agree on them."""
    before = sum(len(past.tool_calls or ()) for past in request.messages) if calls else 0
    written = []
    for number, call in enumerate(calls, start=before):
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        function = {"name": _encodable(call.name), "arguments": _encodable(arguments)}
        own_id = _encodable(call.id or "") or call_id(
            model.dialect.ids, function["name"], number, f"{unique}:{number}"
        )
        written.append({"id": own_id, "type": "function", "function": function})
    return written


def _usage_object(usage: Usage, details: dict[str, int]) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": details | {"reasoning_tokens": usage.reasoning_tokens},
    }


def completion_of(
    model: Model,
    tokenizer: Tokenizer,
    plan: Plan,
    generations: dict[int, Generation],
    opened: Opened,
) -> Completion:
    request, fingerprint = plan.request, opened.system_fingerprint
    if request.token_limit == 0:
        empty: dict[str, Any] = {"token_ids": [], "logprobs": [], "ended_by": "length"}
        generations = {index: replace(each, **empty) for index, each in generations.items()}
    first = next(iter(generations.values()))
    choices: list[dict[str, Any]] = []
    raw, budget = [], finishing_budget()
    for index, generation in generations.items():
        ids, ended_by = generation.token_ids, generation.ended_by
        if ended_by == "length" and plan.limited_by_context:
            ended_by = "context"
        choice, generated = _choice(model, tokenizer, plan, ids, ended_by, opened.id, index, budget)
        raw.append(generated)
        choice["logprobs"] = None
        if request.logprobs:
            choice["logprobs"] = _logprobs(tokenizer, plan, first, generation)
        if request.logprobs or request.beam_width > 1:
            choice["cumulative_logprob"] = logprobs.cumulative(generation.logprobs)
        if generation.confidence is not None:
            choice["confidence"] = generation.confidence
        if generation.logits:
            choice["generation_logits"] = generation.logits
        if request.return_token_ids:
            choice["token_ids"] = ids
        choices.append(choice)

    # Later choices find the prompt that the first one cached, but it is counted only once.
    cached = min(generation.cached_tokens for generation in generations.values())
    usage, details = _usage(raw, plan.prompt_tokens, cached), {}
    if discarded := sum(generation.discarded for generation in generations.values()):
        usage += Usage(completion_tokens=discarded)
    if plan.draft:
        accepted = sum(generation.accepted for generation in generations.values())
        details = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": discarded}
    body: dict[str, Any] = {
        "id": opened.id,
        "object": "text_completion" if request.is_completion else "chat.completion",
        "created": opened.created,
        "model": request.model,
        "system_fingerprint": fingerprint,
        "choices": choices,
        "usage": _usage_object(usage, details),
    }
    if first.context_logits:
        body["context_logits"] = first.context_logits
    if request.return_token_ids:
        body["prompt_token_ids"] = plan.prompt
    if request.prompt_logprobs is not None:
        body["prompt_logprobs"] = logprobs.for_prompt(tokenizer, first.prompt_logprobs)
    return Completion(
        msgspec.json.encode(body),
        usage,
        _flags(choices),
        tuple(raw),
        fingerprint,
        echo=echo_of(request) if request.return_response else b"",
        confidence=_lowest_confidence(choices) if plan.closed else None,
        closed=closed_names(request),
    )


def _choice(
    model: Model,
    tokenizer: Tokenizer,
    plan: Plan,
    ids: list[int],
    ended_by: str,
    id: str,
    index: int,
    budget: Budget,
) -> tuple[dict[str, Any], RawChoice]:
    """All of a choice that follows from its tokens."""
    request = plan.request
    said = ids[:-1] if ids and _is_left_out(model, plan, ids[-1]) else ids
    text, tokens_before = tokenizer.decode_escaped(said, plan.guided)
    floor = floor_of(tokenizer, plan, said)
    finished = finish(model, request, text, ended_by, plan.reasoning_open, floor, budget)
    edges = [tokens_before(at) for span in finished.thoughts for at in (span.start, span.end)]
    thought = sum(edges[1::2]) - sum(edges[::2])
    whole = unescape(text) + (tokenizer.decode(ids[-1:]) if said is not ids else "")
    raw = RawChoice(ids, whole, ended_by, plan.reasoning_open, thought)
    choice: dict[str, Any] = {"index": index}
    if request.is_completion:
        choice["text"] = (prompt_text(tokenizer, plan) if request.echo else "") + (
            finished.content or ""
        )
    else:
        choice["message"] = message_of(model, request, finished, f"{id}:{index}")
    choice["finish_reason"] = finished.finish_reason
    choice["flags"] = finished.flags + ["input_shortened"] * plan.shortened
    if finished.mismatch:
        choice["mismatch"] = _encodable(finished.mismatch)
    return choice, raw


class OtherTokenizer(Exception):
    """Stored tokens do not spell their stored text."""


def finished_again(
    model: Model, tokenizer: Tokenizer, plan: Plan, stored: Completion, digest: str
) -> tuple[Completion, bool]:
    """Also whether any choice has changed. `digest` is the model's."""
    body, budget, raw, choices = msgspec.json.decode(stored.body), finishing_budget(), [], []
    for before, kept in zip(body["choices"], stored.raw, strict=True):
        arguments = (kept.token_ids, kept.ended_by, body["id"], before["index"], budget)
        choice, generated = _choice(model, tokenizer, plan, *arguments)
        if generated.text != kept.text:
            raise OtherTokenizer
        rest = {name: value for name, value in before.items() if name != "mismatch"}
        choices.append(before if _said(before) == _said(choice) else rest | choice)
        raw.append(generated)
    changed = choices != body["choices"]
    usage = replace(stored.usage, reasoning_tokens=_usage(raw).reasoning_tokens)
    fingerprint = f"{stored.fingerprint.rpartition('_')[0]}_{digest[:8]}"
    body["usage"] = _usage_object(usage, body["usage"]["completion_tokens_details"])
    encoded = msgspec.json.encode(body | {"choices": choices, "system_fingerprint": fingerprint})
    again = replace(stored, body=encoded, usage=usage, raw=tuple(raw), fingerprint=fingerprint)
    return replace(again, flags=_flags(choices)), changed


def _said(choice: dict[str, Any]) -> list[Any]:
    """Without the ids of its calls, which need not follow from anything."""
    message = choice.get("message") or {}
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    texts = [choice.get("text"), message.get("content"), message.get("reasoning")]
    return [*texts, calls, choice["finish_reason"], choice["flags"]]


def _is_left_out(model: Model, plan: Plan, last: int) -> bool:
    """Whether a generation's last token is a stop that is no part of its text."""
    if last not in plan.sampling.stop_token_ids:
        return False
    return not plan.request.include_stop_str_in_output or last in model.profile.eos


def with_earlier_choices(new: Completion, redone: Sequence[int], earlier: Completion) -> Completion:
    """After a retry of only some choices, put the others back."""
    body, raw = msgspec.json.decode(new.body), list(earlier.raw)
    choices = msgspec.json.decode(earlier.body)["choices"]
    for index, choice, generated in zip(redone, body["choices"], new.raw, strict=True):
        choices[index], raw[index] = choice, generated
    kept = _usage([each for index, each in enumerate(raw) if index not in redone])
    usage = new.usage + kept
    counted = _usage_object(usage, body["usage"]["completion_tokens_details"])
    encoded = msgspec.json.encode(body | {"choices": choices, "usage": counted})
    return Completion(
        encoded,
        usage,
        _flags(choices),
        tuple(raw),
        new.fingerprint,
        kept,
        confidence=_lowest_confidence(choices),
        closed=new.closed,
    )


def _lowest_confidence(choices: list[dict[str, Any]]) -> float | None:
    return min((s for s in map(lowest_confidence, choices) if s is not None), default=None)


def _usage(raw: list[RawChoice], prompt_tokens: int = 0, cached_tokens: int = 0) -> Usage:
    written = sum(len(choice.token_ids) for choice in raw)
    return Usage(prompt_tokens, cached_tokens, written, sum(c.reasoning_tokens for c in raw))


def _flags(choices: list[dict[str, Any]]) -> tuple[str, ...]:
    return tuple(sorted({flag for choice in choices for flag in choice["flags"]}))


def prompt_text(tokenizer: Tokenizer, plan: Plan) -> str:
    given = plan.request.prompt
    is_whole = isinstance(given, str) and plan.request.truncate_prompt_tokens is None
    return str(given) if is_whole else tokenizer.document(plan.prompt)


def _logprobs(
    tokenizer: Tokenizer, plan: Plan, first: Generation, generation: Generation
) -> dict[str, Any]:
    """Only the `first` choice scores the prompt."""
    request, top = plan.request, plan.request.top_logprobs
    if not request.is_completion:
        return logprobs.for_chat(tokenizer, generation.logprobs, top)
    # Nothing predicts the first token. OpenAI's schema allows no null, and 0 keeps sums right.
    echoed = [[(plan.prompt[0], 0.0, 1)], *first.prompt_logprobs] if request.echo else []
    length = len(prompt_text(tokenizer, plan))
    return logprobs.for_text(tokenizer, echoed, generation.logprobs, top, length)


def _encodable(text: str) -> str:
    """A lone surrogate, which only unsanitized JSON can hold, goes back to being an escape."""
    return text.encode(errors="backslashreplace").decode()
