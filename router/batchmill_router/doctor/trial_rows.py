"""The rows of a trial, and what their results say. A model's own whims are only warnings."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from batchmill.doctor import Finding
from batchmill.protocol import EMBEDDINGS_URL, RERANK_URL, Result, excerpt

ANSWER_TOKENS = 2048  # a model may reason first
SPEED_TOKENS = 64
STOP = "9"
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "edible": {"type": "boolean"}},
    "required": ["colour", "edible"],
    "additionalProperties": False,
}
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "The weather in a city now.", "parameters": _CITY}
_PROFILE = "compare `batchmill run --raw` with `batchmill inspect`, and correct the `profile`"
_LOG = "read the service's log"

_QUERY = "What is the capital of France?"
_TEXTS = ["Bake the loaf for forty minutes.", "Paris is the capital of France."]

Request = dict[str, Any]

# A pooling model takes one of these, and refuses the other.
POOLING_ROWS: list[Request] = [
    {"url": EMBEDDINGS_URL, "body": {"input": [_QUERY, *_TEXTS]}},
    {"url": RERANK_URL, "body": {"query": _QUERY, "documents": _TEXTS}},
]


def trial_rows(is_chat: bool) -> list[Request]:
    """A model with no chat template has no turns to end, and no tools."""

    def asked(text: str, **fields: object) -> Request:
        said = {"messages": [{"role": "user", "content": text}]} if is_chat else {"prompt": text}
        return {**said, "max_tokens": ANSWER_TOKENS, **fields}

    form = {"type": "json_schema", "json_schema": {"name": "tomato", "schema": _SCHEMA}}
    rows = {
        # With EOS ignored, only the stop string can end it early.
        "stop": {"prompt": "1, 2, 3, 4, 5, 6,", "stop": STOP, "ignore_eos": True, "max_tokens": 32},
        "schema": asked("Describe a ripe tomato in JSON.", response_format=form),
    }
    if is_chat:
        tools = [{"type": "function", "function": _TOOL}]
        weather = asked("What is the weather in Paris now? Use the tool.", tools=tools)
        rows["eos"] = asked("What is the capital of France? Answer in one word.")
        rows |= {"call": weather, "forced call": weather | {"tool_choice": "required"}}
    return [{"custom_id": id, "temperature": 0, **row} for id, row in rows.items()]


def speed_rows(count: int) -> list[Request]:
    """Sampled, so that vLLM's top-p kernel runs too."""
    settings = {"max_tokens": SPEED_TOKENS, "ignore_eos": True, "temperature": 1, "top_p": 0.95}
    return [{"prompt": f"Story {number}: Once upon a time", **settings} for number in range(count)]


def judge_rows(results: Mapping[str, Result]) -> Iterator[Finding]:
    judges = {"eos": _judge_eos, "stop": _judge_stop, "schema": _judge_schema}
    for check, judge in judges.items():
        result = results.get(check)
        yield (_failure(check, result) or judge(result)) if result else _no_chat(check)
    if "call" in results:
        yield _judge_tools(results["call"], results["forced call"])
    else:
        yield _no_chat("tools")


def judge_pooling(embedded: Result, ranked: Result) -> Finding:
    if ranked.body:
        best = ranked.body["results"][0]["index"]
    elif failure := _failure("pooling", ranked if _is_for_another(embedded) else embedded):
        return failure
    else:
        query, *texts = embedded.embeddings
        best = min(range(len(texts)), key=lambda at: math.dist(query, texts[at]))
    message = f"for {_QUERY!r}, the model prefers {_TEXTS[best]!r}"
    if best:
        return Finding("pooling", "ok", message)
    return Finding("pooling", "warning", message, "check the weights and `dtype`")


def _is_for_another(result: Result) -> bool:
    return result.error is not None and result.error.param == "model"


def _no_chat(check: str) -> Finding:
    return Finding(check, "skipped", "the model has no chat template, so rows need `prompt`")


def _failure(check: str, result: Result) -> Finding | None:
    if result.error is None:
        return None
    remedy = f"look up `{result.error.code}` in docs/errors.md, and {_LOG}"
    return Finding(check, "failed", f"the row failed: {result.error.message}", remedy)


def _said(result: Result) -> str:
    return repr(excerpt(" ".join((result.content or "").split()), 60))


def _cut(check: str, result: Result) -> Finding:
    message = f"the answer had not ended after {result.usage.completion_tokens:,} tokens"
    if "unclosed_reasoning" in result.flags:
        return Finding(check, "warning", f"{message} of reasoning", "give rows a high `max_tokens`")
    return Finding(check, "warning", f"{message}: {_said(result)}", _PROFILE)


def _judge_eos(result: Result) -> Finding:
    if "truncated" in result.flags:
        return _cut("eos", result)
    if result.flags:
        message = f"the answer {_said(result)} is flagged {', '.join(result.flags)}"
        return Finding("eos", "warning", message, _PROFILE)
    return Finding("eos", "ok", f"the model ended its answer by itself: {_said(result)}")


def _judge_stop(result: Result) -> Finding:
    if STOP in (result.content or ""):
        message = f"the text ran past the stop string {STOP!r}: {_said(result)}"
        return Finding("stop", "failed", message, "report this as a fault in Batchmill")
    if result.finish_reason != "stop":
        message = f"the model did not count from 6 up to the stop string {STOP!r}: {_said(result)}"
        return Finding("stop", "warning", message, "if that is nonsense, check weights and `dtype`")
    return Finding("stop", "ok", f"counting on from 6 ended before {STOP!r}: {_said(result)}")


def _judge_schema(result: Result) -> Finding:
    if "truncated" in result.flags:
        return _cut("schema", result)
    if {"schema_mismatch", "empty"} & set(result.flags):
        return Finding("schema", "failed", f"the answer does not fit: {_said(result)}", _PROFILE)
    return Finding("schema", "ok", f"the answer fits the schema: {_said(result)}")


def _judge_tools(chosen: Result, forced: Result) -> Finding:
    if chosen.error and chosen.error.code == "unsupported_parameter":
        cause, _, advice = chosen.error.message.partition("`tools`: ")[2].partition("; ")
        return Finding("tools", "skipped", f"rows with tools are refused: {cause}", advice or None)
    if failure := _failure("tools", chosen) or _failure("tools", forced):
        return failure
    if cut := next((each for each in (chosen, forced) if "truncated" in each.flags), None):
        return _cut("tools", cut)
    if not forced.tool_calls:
        return Finding("tools", "failed", f"a forced call was not read: {_said(forced)}", _PROFILE)
    if not chosen.tool_calls:
        message = f"a forced call works, but left to choose, the model said {_said(chosen)}"
        return Finding("tools", "warning", message, f"if that was meant as a call, {_PROFILE}")
    function = chosen.tool_calls[0]["function"]
    return Finding("tools", "ok", f"the model called {function['name']}({function['arguments']})")


def judge_speed(results: list[Result], seconds: float, replicas: int) -> Finding:
    if failure := next(filter(None, (_failure("speed", result) for result in results)), None):
        return failure
    tokens = sum(result.usage.completion_tokens for result in results)
    rate, rows = round(tokens / seconds, 1), len(results)
    message = f"{rate:,.0f} tokens/s, from {rows:,} rows of {tokens // rows} output tokens"
    message += f" on {replicas} replica{'s' * (replicas != 1)}"
    figures = {"tokens_per_second": rate, "rows": rows, "seconds": seconds, "replicas": replicas}
    return Finding("speed", "ok", message, None, figures)
