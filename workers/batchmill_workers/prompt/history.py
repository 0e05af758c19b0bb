"""Puts a request's messages into the form that the model's chat template takes."""

import hashlib
import itertools
import json
import re

from batchmill.protocol import ChatRequest, Message, Refusal
from batchmill_workers.model import Model
from batchmill_workers.profile import IMAGE, THOUGHT_KEYS, ChatTemplate, IdStyle, Turn
from batchmill_workers.text import Spellings, map_strings, without_control_codes
from batchmill_workers.toolcalls import Call, WritesCalls, as_arguments

Content = str | list[dict[str, str]]

_ID_PATTERNS = {"long": r".+", "short": r"[A-Za-z0-9]{9}", "named": r"functions\..+:[0-9]+"}


def call_id(style: IdStyle, name: str, number: int, unique: str) -> str:
    """The id of a conversation's call with this number, in the form that the template takes."""
    if style == "named":
        return f"functions.{name}:{number}"
    digest = hashlib.sha256(unique.encode()).hexdigest()
    return digest[:9] if style == "short" else f"call_{digest[:24]}"


def turns_of(model: Model, template: ChatTemplate, request: ChatRequest) -> list[Turn]:
    turns: list[Turn] = []
    made: dict[str | None, Turn] = {}  # the latest call under each of the request's ids
    count, as_answers = 0, model.answers_for_call(request)
    for index, message in enumerate(request.messages):
        role = message.role
        if role == "developer" and "developer" not in template.source:
            role = "system"
        if model.dialect.drops and not (as_answers and role in ("assistant", "tool")):
            _check_kept(model, message, index)
        if role == "assistant":
            turn, calls = _assistant(model, request, index, count)
            made |= {old.id: new for old, new in zip(message.tool_calls or (), calls, strict=True)}
            count += len(calls)
        else:
            guard = model.not_for_users if role in ("user", "tool") else model.not_for_assistant
            turn = {"role": role, "content": _content(message, guard)}
        if role == "tool" and as_answers:
            turn = _result_from_user(model, turn, made.get(message.tool_call_id))
        elif role == "tool":
            if call := made.get(message.tool_call_id):
                turn |= {"tool_call_id": call["id"]}
                if model.dialect.names_results:
                    turn["name"] = call["function"]["name"]
            elif message.tool_call_id:
                turn["tool_call_id"] = model.not_for_users.escape(message.tool_call_id)
        if message.name:
            turn["name"] = model.not_for_users.escape(message.name)
        turns.append(turn)
    return _with_results_joined(request, turns) if as_answers else turns


def _result_from_user(model: Model, result: Turn, call: Turn | None) -> Turn:
    """A model that takes no tools knows no role for them."""
    name = model.not_for_users.escape(call["function"]["name"]) if call else "The function"
    return {"role": "user", "content": _joined([f"{name} returned:", result["content"]])}


def _with_results_joined(request: ChatRequest, turns: list[Turn]) -> list[Turn]:
    """Many templates refuse two messages in a row from the user."""
    joined: list[Turn] = []
    pairs = zip(request.messages, turns, strict=True)
    for _, group in itertools.groupby(pairs, lambda pair: pair[1]["role"]):
        messages, run = zip(*group, strict=True)
        if any(message.role == "tool" for message in messages):
            run = (run[-1] | {"content": _joined([turn["content"] for turn in run])},)
        joined += run
    return joined


def _joined(contents: list[Content]) -> Content:
    if len(texts := [each for each in contents if isinstance(each, str)]) == len(contents):
        return "\n\n".join(texts)
    parts = ([{"type": "text", "text": f"{c}\n\n"}] if isinstance(c, str) else c for c in contents)
    return list(itertools.chain.from_iterable(parts))


def _content(message: Message, guard: Spellings) -> Content:
    """Neighbouring texts are joined first, or two halves could spell a token."""
    if not isinstance(message.content, list) or not any(part.image for part in message.content):
        return guard.escape(message.text)
    parts = []
    for is_text, run in itertools.groupby(message.content, lambda part: part.type == "text"):
        if is_text:
            text = "\n".join(part.text or "" for part in run)
            parts.append({"type": "text", "text": guard.escape(text)})
        else:
            parts += [IMAGE for _ in run]
    return parts


def _check_kept(model: Model, message: Message, index: int) -> None:
    instructs = message.role in ("system", "developer")
    present = {
        "a system message": instructs and index == 0,
        "a system message after the first turn": instructs and index > 0,
        "a tool message": message.role == "tool",
        "a second call in one message": len(message.tool_calls or ()) > 1,
    }
    for what in model.dialect.drops:
        if present[what]:
            raise Refusal(
                f"`messages[{index}]`: the chat template drops {what};"
                " change the messages, or set `profile.chat_template`",
                param=f"messages[{index}]",
            )


def _assistant(
    model: Model, request: ChatRequest, index: int, count: int
) -> tuple[Turn, list[Turn]]:
    """A past turn of the model's, and its calls. `count` calls came before it."""
    message, dialect = request.messages[index], model.dialect

    def clean(text: str) -> str:
        return model.not_for_assistant.escape(
            without_control_codes(text) if request.sanitize else text
        )

    content = clean(message.text)
    thought = clean(message.reasoning or message.reasoning_content or "")
    calls, written = [], []
    for number, past in enumerate(message.tool_calls or ()):
        name, arguments = clean(past.function.name), as_arguments(past.function.arguments)
        if arguments is None:
            at = f"messages[{index}].tool_calls[{number}].function.arguments"
            raise Refusal(f"`{at}` is not a JSON object", param=at)
        arguments = map_strings(arguments, clean)
        calls.append(Call(name, arguments))
        own_id = clean(past.id or "")
        if not re.fullmatch(_ID_PATTERNS[dialect.ids], own_id):
            own_id = call_id(dialect.ids, name, count + number, f"{count + number}")
        shown = (
            json.dumps(arguments, ensure_ascii=False) if dialect.arguments_as_text else arguments
        )
        function = {"name": name, "arguments": shown}
        written.append({"id": own_id, "type": "function", "function": function})

    turn: Turn = {"role": "assistant", "content": content}
    if calls and dialect.writes_calls and not model.answers_for_call(request):
        if thought and content and not dialect.text_beside_thought:
            thought, content = f"{thought}\n{content}", ""
        turn |= {"content": content or dialect.no_content, "tool_calls": written}
    elif calls and isinstance(tool_format := model.tool_format_for(request), WritesCalls):
        turn["content"] = "\n".join(filter(None, (content, tool_format.write(calls))))
    elif calls:
        raise Refusal(
            f"`messages[{index}]`: the chat template drops `tool_calls`;"
            " set `profile.chat_template` to one that shows them",
            param=f"messages[{index}].tool_calls",
        )
    return turn | dict.fromkeys(
        THOUGHT_KEYS if thought or dialect.needs_thought else (), thought
    ), written
