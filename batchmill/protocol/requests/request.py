"""A request, and the checks that need no model. A field is honoured or refused by name."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from batchmill.protocol.errors import Refusal, excerpt
from batchmill.protocol.requests import bad_fields
from batchmill.protocol.requests.decoding import Matrix
from batchmill.protocol.requests.messages import (
    Function,
    ImageUrl,
    Message,
    Name,
    NamedTool,
    Tool,
    check_message,
)
from batchmill.protocol.requests.pooling import (
    POOLING_SETTINGS,
    PoolingRequest,
    check_pooling_settings,
    pooling_request,
)
from batchmill.protocol.requests.spans import TextSpans, check_spans
from batchmill.protocol.requests.spellings import SPELLINGS, canonical, canonical_layers
from batchmill.protocol.stored import Row

MAX_CHOICES = 1024
MAX_BEAMS = 64
MAX_NGRAM = 256
MAX_STOPS = 256
MAX_STOP_LENGTH = 4096

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Limit = Annotated[int, Meta(ge=-1, lt=2**31)]
Share = Annotated[float, Meta(gt=0, le=1)]
TokenSet = Annotated[list[Count], Meta(max_length=MAX_STOPS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Phrase = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_LENGTH)]
Phrases = Annotated[list[Phrase], Meta(max_length=MAX_STOPS)]


class JsonSchema(Struct, frozen=True, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, frozen=True, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the key `json_schema` goes with the type json_schema, and no other")


class StructuredOutputs(Struct, frozen=True, forbid_unknown_fields=True):
    json: dict[str, Any] | Name | None = None
    json_object: bool | None = None
    regex: Name | None = None
    choice: Annotated[list[Name], Meta(min_length=1)] | None = None
    grammar: Name | None = None
    structural_tag: Name | None = None

    def __post_init__(self) -> None:
        if sum(value not in (None, False) for value in msgspec.structs.astuple(self)) != 1:
            raise ValueError(f"give exactly one of {', '.join(self.__struct_fields__)}")


class AsResponse(Struct, frozen=True, forbid_unknown_fields=True):
    """Marks a chat that came as a request for /v1/responses."""

    instructions: str | None = None  # they are in `messages` too


class ChatRequest(Struct, frozen=True, forbid_unknown_fields=True):
    """A chat, or with `prompt` a text completion. None leaves a setting to the model's defaults."""

    model: Name | None = None
    messages: list[Message] = []
    prompt: str | list[Count] | None = None
    prompt_token_ids: list[Count] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Name | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    echo: bool = False
    truncate_prompt_tokens: Limit | None = None
    shorten: TextSpans | None = None
    prompt_embedding_table: Matrix | None = None
    cache_salt: Name | None = None

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Limit | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[str | int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    bad_words: Phrases = []
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=MAX_NGRAM)] = 0
    top_p_decay: Share = 1
    top_p_min: Annotated[float, Meta(ge=0, le=1)] = 0
    top_p_reset_ids: Count | TokenSet = []

    beam_width: Annotated[int, Meta(ge=1, le=MAX_BEAMS)] = 1
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 0
    early_stopping: bool | Literal[0, 1, 2, "never"] = True
    beam_search_diversity_rate: Annotated[float, Meta(ge=-100, le=100)] = 0

    prediction: Any = None
    draft_input_ids: list[Count] = []
    draft_logits: Matrix | None = None
    draft_acceptance_threshold: Share | None = None

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Phrase | Phrases = []
    stop_token_ids: TokenSet = []
    ignore_eos: bool = False
    stop_on_repetition: bool = False
    thinking_token_budget: Limit = -1

    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    show_schema: bool | None = None

    logprobs: bool = False
    top_logprobs: Count = 0
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_context_logits: bool = False
    return_generation_logits: bool = False
    return_function_call: bool = False
    return_confidence: bool = False
    return_response: AsResponse | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    sanitize: bool = True

    @property
    def is_completion(self) -> bool:
        """Whether this is for /v1/completions, and gets a `text_completion` and no message."""
        return self.prompt is not None

    @property
    def images(self) -> dict[str, ImageUrl]:
        """Every image, in order, under the name of its place."""
        return {
            f"messages[{index}].content[{number}]": image
            for index, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for number, part in enumerate(message.content)
            if (image := part.image)
        }

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def callable_tools(self) -> list[Function]:
        """The functions that this turn may call."""
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return [t.function for t in self.tools if t.function.name == choice.function.name]
        return [] if choice == "none" else [tool.function for tool in self.tools]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def structure(self) -> StructuredOutputs | None:
        """The form that the answer must take, whichever field asked for it."""
        wanted = self.response_format
        if wanted is None or wanted.type == "text":
            return self.structured_outputs
        if wanted.json_schema is None:
            return StructuredOutputs(json_object=True)
        return StructuredOutputs(json=wanted.json_schema.schema)

    @property
    def shows_schema(self) -> bool:
        """OpenAI's field is shown to the model, as at OpenAI, and vLLM's is not, as in vLLM."""
        return self.structured_outputs is None if self.show_schema is None else self.show_schema


_FIELDS = frozenset(ChatRequest.__struct_fields__)
_KNOWN = _FIELDS | SPELLINGS | bad_fields.IGNORED
REQUEST_NAMES = _KNOWN.union(bad_fields.REFUSED)  # honoured, ignored or refused with advice
GENERATION_NAMES = REQUEST_NAMES - bad_fields.IGNORED
_NESTED = (Message, ImageUrl, Tool, Function, ResponseFormat, JsonSchema, StructuredOutputs)
_NESTED_FIELDS = frozenset(field for struct in _NESTED for field in struct.__struct_fields__)
_OF_TEMPLATE = (
    "chat_template_kwargs",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
    "show_schema",
)
_OF_CHAT = (*_OF_TEMPLATE, "tools", "tool_choice", "parallel_tool_calls", "thinking_token_budget")
SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
_SYNONYMS = (
    {"max_tokens", "max_completion_tokens"},
    {"response_format", "structured_outputs"},
    {"messages", "prompt", "prompt_token_ids"},
)
# Setting one of these does more than replace the field of the same name.
_REPLACING = frozenset({"chat_template_kwargs", "beam_width"}).union(*_SYNONYMS)


def request_of(row: Row, defaults: dict[str, Any]) -> ChatRequest:
    """A stored row's request, with what retries have changed and the model's `defaults`."""
    return parse_request(_fields_of(row, defaults))


def pooling_request_of(row: Row, defaults: dict[str, Any]) -> PoolingRequest:
    """The same, for a row of any other kind."""
    return pooling_request(row.kind, _fields_of(row, defaults))


def _fields_of(row: Row, defaults: dict[str, Any]) -> dict[str, Any]:
    body = overlay(msgspec.json.decode(row.body), msgspec.json.decode(row.changes))
    return overlay(defaults, body)


def parse_request(body: dict[str, Any]) -> ChatRequest:
    """Check a whole request, or raise `Refusal`."""
    request = _convert(body)
    if request.top_logprobs and not request.logprobs:
        raise Refusal("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
    if request.is_completion:
        for name in ("messages", "prompt_token_ids", "tools", *_OF_TEMPLATE):
            if getattr(request, name):
                raise Refusal(f"`{name}` is for a chat, and cannot go with `prompt`", param=name)
    else:
        _check_chat(request)
    if request.return_response and (request.n > 1 or request.is_completion):
        name = "n" if request.n > 1 else "prompt"
        raise Refusal(f"`{name}` cannot go in a request for /v1/responses", param=name)
    if request.shorten is not None:
        if not request.messages or request.images:
            raise Refusal("`shorten` needs `messages` of text alone", param="shorten")
        check_spans(request.shorten, [message.content for message in request.messages])
    if request.must_call and not request.callable_tools:
        raise Refusal("`tool_choice` asks for a function that `tools` lacks", param="tool_choice")
    return request


def _check_chat(request: ChatRequest) -> None:
    if bool(request.messages) == bool(request.prompt_token_ids):
        problem = "cannot go with `prompt_token_ids`" if request.messages else "is missing or empty"
        raise Refusal(f"`messages` {problem}", param="messages")
    if request.token_limit == 0:
        name = "max_tokens" if request.max_tokens == 0 else "max_completion_tokens"
        raise Refusal(f"`{name}`: expected `int` >= 1", param=name)
    for name, advice in bad_fields.ONLY_FOR_TEXT.items():
        if getattr(request, name):
            raise bad_fields.unsupported(name, advice)
    if request.prompt_token_ids:
        for name in _OF_TEMPLATE:
            if getattr(request, name):
                raise Refusal(f"`{name}` needs `messages`, not `prompt_token_ids`", param=name)
    elif request.continue_final_message and (
        request.add_generation_prompt or request.messages[-1].role != "assistant"
    ):
        raise Refusal(
            "`continue_final_message` needs a last message from the assistant, "
            "and no `add_generation_prompt`",
            param="continue_final_message",
        )


def check_fields(fields: dict[str, Any]) -> None:
    """Check part of a request, which other fields will complete, or raise `Refusal`."""
    fields = dict(canonical(fields))
    if settings := {name: fields.pop(name) for name in POOLING_SETTINGS & fields.keys()}:
        check_pooling_settings(settings)
    _convert(fields)


def overlay(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merge two bodies. `over` wins wherever it is not null, under either name of a setting."""
    under, over = canonical_layers(under, over)
    said = {name: value for name, value in over.items() if value is not None}
    if not under or _REPLACING.isdisjoint(said):
        return under | said
    replaced = {name for group in _SYNONYMS if not group.isdisjoint(said) for name in group}
    if "prompt_token_ids" in said:
        replaced.add("show_schema")
    if "prompt" in said:
        replaced.update(_OF_CHAT)  # a model's defaults for its chats
    if said.get("beam_width", 1) != 1:
        replaced.update(SAMPLING_FIELDS, ["top_p_decay"])  # a beam search draws no samples
    merged = {name: value for name, value in under.items() if name not in replaced} | said
    # Each template argument is a setting of its own.
    below, above = under.get("chat_template_kwargs"), said.get("chat_template_kwargs")
    if isinstance(below, dict) and isinstance(above, dict):
        merged["chat_template_kwargs"] = below | above
    return merged


def _convert(body: dict[str, Any]) -> ChatRequest:
    fields: dict[str, Any] = {}
    for name, value in canonical(body).items():
        if value is None or name in bad_fields.IGNORED:
            continue
        if name in _FIELDS:
            fields[name] = bad_fields.as_whole(value)
        elif name not in bad_fields.REFUSED:
            problem = bad_fields.unknown(str(name), _KNOWN, "; your own data goes in `metadata`")
            raise Refusal(problem, param=str(name))
        elif value != bad_fields.NO_OP_VALUES.get(name):
            raise bad_fields.unsupported(name, bad_fields.REFUSED[name])
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_without_nulls(message) for message in fields["messages"]]
    elif "prompt_token_ids" not in fields:
        fields |= _text_fields(fields)
    try:
        request = msgspec.convert(fields, ChatRequest)
    except msgspec.ValidationError as error:
        raise bad_fields.explain(error, _NESTED_FIELDS) from None
    _check_agreement(request)
    for index, message in enumerate(request.messages):
        check_message(message, index)
    return request


def _text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields that the completions API writes in a form of its own, in ours."""
    found: dict[str, Any] = {}
    prompt, count = fields.get("prompt"), fields.get("logprobs")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            problem = f"`prompt` lists {len(prompt)} prompts; give each a row of its own"
            raise Refusal(problem, param="prompt", code="unsupported_parameter")
        prompt = found["prompt"] = prompt[0]
    if prompt == []:
        raise Refusal("`prompt` is an empty list", param="prompt")
    if type(count) is int:
        if not 0 <= count < 2**31:
            raise Refusal("`logprobs` is a number of alternatives, from 0", param="logprobs")
        found |= {"logprobs": True, "top_logprobs": count}
    return found


def _without_nulls(message: object) -> object:
    if isinstance(message, dict) and None in message.values():
        return {name: value for name, value in message.items() if value is not None}
    return message


def _check_agreement(request: ChatRequest) -> None:
    limit = request.token_limit
    if request.max_tokens not in (None, limit):
        raise Refusal("`max_tokens` and `max_completion_tokens` differ", param="max_tokens")
    if limit is not None and request.min_tokens > limit:
        raise Refusal(f"`min_tokens` is above the limit of {limit} tokens", param="min_tokens")
    if request.structured_outputs and request.structure is not request.structured_outputs:
        message = "`structured_outputs` cannot go with `response_format`"
        raise Refusal(message, param="structured_outputs")
    for key in request.logit_bias:
        if not re.fullmatch(r"[0-9]{1,9}", str(key)):
            problem = f"`logit_bias`: the key {excerpt(repr(key))} is not a token id"
            raise Refusal(problem, param="logit_bias")
