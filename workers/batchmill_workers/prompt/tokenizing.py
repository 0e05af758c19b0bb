"""Makes a request's prompt, as tokens, and fits it to the context."""

from collections.abc import Generator
from typing import TypeVar, cast

from msgspec.structs import replace

from batchmill.protocol import ChatRequest, Refusal
from batchmill_workers.engines import EngineInfo
from batchmill_workers.limits import NotQuick, in_a_hurry
from batchmill_workers.model import Model, Tokenizer
from batchmill_workers.prompt.instruction import instruction_for
from batchmill_workers.prompt.rendering import TurnStart, render, turn_start_of
from batchmill_workers.prompt.shortening import shortened, truncated

T = TypeVar("T")
# Work that hands out each text and is sent its tokens, so that many rows are tokenized together.
Tokenizing = Generator[str, list[int], T]

# In characters. No text with longer tokens can fit, and few texts with longer than usual ones do.
_MAX_TOKEN_LENGTH = 256
_USUAL_TOKEN_LENGTH = 6
# Tokenizing takes memory by the character. The larger of these two is the limit.
MAX_TOKENIZED_CHARACTERS = 1 << 22
MAX_CHARACTERS_PER_TOKEN = 16  # of the context
_QUICK_CHARACTERS = 1 << 20  # a tokenizer cannot be interrupted, so its work is judged by size
_QUICK_SHORTENING = 1 << 16  # in characters too; a text is tokenized several times to be cut
_BATCHED_CHARACTERS = 1 << 15  # a longer text is tokenized alone, for the memory that it takes
# A prompt that is cut leaves this for an answer that has no limit, or a quarter of a small context.
ANSWER_ROOM = 4096


def alone(tokenizer: Tokenizer, work: Tokenizing[T]) -> T:
    try:
        text = next(work)
        while True:
            text = work.send(tokenizer.encode(text))
    except StopIteration as end:
        return cast(T, end.value)


def fitted_prompt(
    model: Model,
    tokenizer: Tokenizer,
    request: ChatRequest,
    info: EngineInfo,
    context: int,
    limit: int | None,
) -> Tokenizing[tuple[list[int], TurnStart, bool]]:
    """The prompt, cut as far as the row allows and needs, and whether it was."""
    wanted = request.truncate_prompt_tokens
    if request.images or (wanted is None and request.shorten is None):
        return *(yield from whole_prompt(model, tokenizer, request, info)), False
    is_set = wanted is not None and 0 <= wanted < context
    if request.messages:
        room = (wanted or 0) if is_set else context - _answer_room(model, request, context, limit)
        if in_a_hurry() and sum(len(each.text) for each in request.messages) > _QUICK_SHORTENING:
            raise NotQuick

        def made(candidate: ChatRequest) -> Tokenizing[tuple[list[int], TurnStart] | None]:
            try:
                return (yield from whole_prompt(model, tokenizer, candidate, info))
            except Refusal as refusal:
                if refusal.code != "context_length_exceeded":
                    raise
                return None

        def measure(candidate: ChatRequest) -> int | None:
            found = alone(tokenizer, made(candidate))
            return len(found[0]) if found else None

        whole = replace(request, truncate_prompt_tokens=None)
        is_above_context = request.shorten is None and not is_set and wanted != -1
        uncut = yield from made(whole)
        if uncut and len(uncut[0]) <= (context - 1 if is_above_context else room):
            return *uncut, False
        if cut := (truncated if request.shorten is None else shortened)(whole, room, measure):
            return *(yield from whole_prompt(model, tokenizer, cut, info)), True
        if not is_set:
            raise too_long(model, request, f"over {room} tokens even without its texts", context)
    prompt, start = yield from whole_prompt(model, tokenizer, request, info)
    last = _last_tokens(request, prompt, context, limit)
    return last, start, len(last) < len(prompt)


def _answer_room(model: Model, request: ChatRequest, context: int, limit: int | None) -> int:
    """A limit that fills the context by itself says nothing of the room that is wanted."""
    room = limit if limit and limit < context else min(context // 4, ANSWER_ROOM)
    if request.truncate_prompt_tokens != -1:  # a generous limit must not crowd the text out
        room = min(room, context // 2)
    wanted = request.structure
    if wanted and wanted.choice and not (request.callable_tools or model.profile.reasoning):
        room = min(room, max(len(choice.encode()) for choice in wanted.choice) + 1)
    return max(room, request.min_tokens)


def _last_tokens(
    request: ChatRequest, prompt: list[int], context: int, limit: int | None
) -> list[int]:
    """The end is kept, since the answer goes on from there."""
    kept, param = request.truncate_prompt_tokens or 0, "truncate_prompt_tokens"
    if kept == -1:
        if limit is None and len(prompt) >= context:
            raise Refusal(f"a `{param}` of -1 needs `max_tokens`, to leave room for", param=param)
        kept = context - max(limit or 1, request.min_tokens)
    if kept < 1:
        raise Refusal(f"`{param}` would leave nothing of the prompt", param=param)
    return prompt[-kept:]


def whole_prompt(
    model: Model, tokenizer: Tokenizer, request: ChatRequest, info: EngineInfo
) -> Tokenizing[tuple[list[int], TurnStart]]:
    context = info.max_model_len
    if prompt := request.prompt_token_ids:
        if request.callable_tools and (why := model.why_no_calls()):
            raise Refusal(f"`tools`: {why}", param="tools", code="unsupported_parameter")
        text = tokenizer.decode_escaped(prompt[-context:])[0] if model.profile.reasoning else ""
        return prompt, turn_start_of(model, text, len(text))
    if request.prompt is not None:
        prompt = yield from _raw_prompt(model, tokenizer, request, request.prompt, info)
        return prompt, TurnStart(begun=True)
    text, start = render(model, request)
    if not (prompt := (yield from _encode(model, tokenizer, request, text, info))):
        raise Refusal("the chat template makes an empty prompt of `messages`", param="messages")
    return prompt, start


def _raw_prompt(
    model: Model,
    tokenizer: Tokenizer,
    request: ChatRequest,
    given: str | list[int],
    info: EngineInfo,
) -> Tokenizing[list[int]]:
    """With no template, the row writes its own markup, so a token's spelling is that token."""
    if isinstance(given, list):
        return given
    prompt, bos = (yield from _encode(model, tokenizer, request, given, info)), tokenizer.opening
    if request.add_special_tokens is not False and prompt[: len(bos)] != bos:
        prompt = bos + prompt
    if not prompt:
        raise Refusal("`prompt` is empty, and this model has no token to start on", param="prompt")
    return prompt


def _encode(
    model: Model, tokenizer: Tokenizer, request: ChatRequest, text: str, info: EngineInfo
) -> Tokenizing[list[int]]:
    param, context = _prompt_field(request), info.max_model_len
    must_fit = request.truncate_prompt_tokens is None
    if must_fit and len(text) > context * _MAX_TOKEN_LENGTH:
        raise too_long(model, request, f"{len(text)} characters", context)
    if len(text) > (most := max(MAX_TOKENIZED_CHARACTERS, context * MAX_CHARACTERS_PER_TOKEN)):
        message = f"the prompt is too long: it has {len(text):,} characters, and {most:,} can be"
        raise Refusal(f"{message} tokenized", param=param, code="context_length_exceeded")
    if len(text) > _QUICK_CHARACTERS and in_a_hurry():
        raise NotQuick
    try:
        text.encode()
    except UnicodeEncodeError:
        message = f"there is a lone surrogate in `{param}`, which is not text"
        raise Refusal(message, param=param) from None
    is_long = must_fit and len(text) > context * _USUAL_TOKEN_LENGTH
    if is_long and tokenizer.surely_exceeds(text, context):
        raise too_long(model, request, f"{len(text)} characters", context)
    prompt = (yield text) if len(text) <= _BATCHED_CHARACTERS else tokenizer.encode(text)
    if tokenizer.size > info.vocab_size and prompt and max(prompt) >= info.vocab_size:
        token = tokenizer.decode([max(prompt)])
        raise Refusal(f"{token} in `{param}` is a token that the model's weights lack", param=param)
    return prompt


def _prompt_field(request: ChatRequest) -> str:
    if request.is_completion:
        return "prompt"
    return "prompt_token_ids" if request.prompt_token_ids else "messages"


def too_long(model: Model, request: ChatRequest, size: str, context: int) -> Refusal:
    told = len(instruction_for(model, request) or "") if request.messages else 0
    shown = f"; the schema or choices take {told:,} characters, unless `show_schema` is false"
    return Refusal(
        f"the prompt is too long: it has {size}, and the model's context (`max_model_len`)"
        f" holds {context} tokens, the answer included; name a column to `shorten`, or if the"
        " model takes more, raise that engine argument" + shown * (told > context // 2),
        param=_prompt_field(request),
        code="context_length_exceeded",
    )
