"""Learns a chat template's habits by rendering conversations whose every word is known."""

import itertools
import json
import re
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from batchmill.protocol import Function
from batchmill_workers.profile.template import (
    IMAGE,
    THOUGHT_KEYS,
    ChatTemplate,
    TemplateRefused,
    Turn,
    in_parts,
)

SYSTEM, QUESTION, THOUGHT, ANSWER, RESULT = (f"Probe{word}" for word in "VWXYZ")
FUNCTION, COUNT_KEY, KEY, VALUE = "probe_lookup", "probe_count", "probe_key", "ProbeValue"
ARGUMENTS = {COUNT_KEY: 3, KEY: VALUE}
TOOL = {
    "type": "function",
    "function": {
        "name": FUNCTION,
        "description": "Looks a thing up.",
        "parameters": {
            "type": "object",
            "properties": {
                COUNT_KEY: {"type": "integer", "description": "How many."},
                KEY: {"type": "string", "description": "Which."},
            },
            "required": list(ARGUMENTS),
        },
    },
}
TOOLS = [msgspec.convert(TOOL["function"], Function)]

# "long" is OpenAI's kind, "short" has nine characters, and "named" holds the function's name.
IdStyle = Literal["long", "short", "named"]
_IDS: dict[IdStyle, str] = {
    "long": "call_0123456789abcdef01234567",
    "short": "a1b2c3d40",
    "named": f"functions.{FUNCTION}:0",
}


_PIECE = re.compile(r"<[^<>\s]*>|\w+|\S")


class CallSamples(Struct, frozen=True):
    """Calls as the model would write them, between its reasoning and its turn's end."""

    one: str = ""
    two: str = ""
    reasoned: str = ""  # one that came after reasoning
    no_arguments: str = ""
    ids: list[str] = []  # those that the calls were given
    has_cdata: bool = False  # whether a value with a bracket is written as XML's CDATA


class Dialect(Struct, frozen=True):
    """The form in which a template wants a conversation."""

    parts: bool = False  # content as a list of typed parts
    # With "argument and system", it shows them only if there is a system message. None: never.
    tools_in: Literal["argument", "argument and system", "system"] | None = None
    needs_thought: bool = False  # whether each of the assistant's messages must have some, if empty
    writes_calls: bool = False  # whether it renders a message's `tool_calls`
    arguments_as_text: bool = False
    no_content: Literal[""] | None = ""  # the content of a message that has only calls
    ids: IdStyle = "long"
    names_results: bool = False  # whether a tool message needs its function's name
    text_beside_thought: bool = True  # whether a message with calls may have both
    drops: frozenset[str] = frozenset()  # what it leaves out of a prompt without a word


class Probe:
    """Each sample is "" where the template has nothing to show."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.dialect = Dialect()
        asking = [_turn("user", QUESTION)]
        if QUESTION not in self._render(asking):
            self.dialect = Dialect(parts=True)
        self.prompt = self._render(asking)
        # Templates that know no parts fail on them, skip them, or print them the way Python does.
        shown = _turn("user", QUESTION) | {"content": [IMAGE, {"type": "text", "text": QUESTION}]}
        pictured = self._render([shown])
        self.pictured = pictured if QUESTION in pictured and "'type'" not in pictured else ""
        self.answer = self._reply(_turn("assistant", ANSWER))
        if self.prompt and not self.answer:
            self.dialect = structs.replace(self.dialect, needs_thought=True)
            self.answer = self._reply(_turn("assistant", ANSWER))
        self.tools_prompt = self._find_tools()
        self.call = self._find_call()
        self.two_calls = self._reply(self._calling(2)) if self.call else ""
        self.empty_call = self._reply(self._calling(arguments={})) if self.call else ""
        self.escaped_call = self._reply(self._calling(arguments={KEY: f"{VALUE} <"}))
        self.call_after_text = self._reply(self._calling() | {"content": ANSWER})
        self.ids = [call["id"] for call in self._calling(2)["tool_calls"]]

        thinking = dict.fromkeys(THOUGHT_KEYS, THOUGHT)
        self.thought = self._after_question(_turn("assistant", ANSWER) | thinking)
        if self.call and THOUGHT not in self.thought:
            self.thought = self._after_question(self._calling() | thinking)
        self.reasoned_call = self._reply(self._calling() | thinking) if self.call else ""
        both = self._reply(self._calling() | thinking | {"content": ANSWER})

        chat = [*asking, _turn("assistant", ANSWER), *asking]
        self.chat = self._render(chat)
        system = self._render([_turn("system", SYSTEM), *chat])
        later = self._render([*chat[:2], _turn("system", SYSTEM), *asking])
        result = _turn("tool", RESULT) | {"tool_call_id": self._calling()["tool_calls"][0]["id"]}
        unnamed, named = (
            self._render([*asking, self._calling(), turn], tools=True)
            for turn in (result, result | {"name": FUNCTION})
        )
        self.tool_round = named.partition(QUESTION)[2]
        self.roles = self.chat + system
        dropped = {
            "a system message": system and SYSTEM not in system,
            "a system message after the first turn": later and SYSTEM not in later,
            "a tool message": self.tool_round and RESULT not in self.tool_round,
            "a second call in one message": self.two_calls.count(VALUE) == 1,
        }
        self.dialect = structs.replace(
            self.dialect,
            # A template that prints the name in place of the role does not need it.
            names_results=not unnamed
            or named.replace(FUNCTION, "tool") != unnamed.replace(FUNCTION, "tool"),
            text_beside_thought=bool(both) or not self.call,
            drops=frozenset(what for what, lost in dropped.items() if lost),
        )

    def thinking_switches(self) -> list[str]:
        """The variables that turn reasoning on and off. A template's own can have these names."""
        asking = [_turn("user", QUESTION)]
        return [
            name
            for name in ("enable_thinking", "thinking")
            if len({self._render(asking, variables={name: on}) for on in (True, False)} - {""}) == 2
        ]

    def _find_tools(self) -> str:
        asking = [_turn("user", QUESTION)]
        if FUNCTION in (prompt := self._render(asking, tools=True)):
            self.dialect = structs.replace(self.dialect, tools_in="argument")
            return prompt
        if FUNCTION in (prompt := self._render([_turn("system", ""), *asking], tools=True)):
            self.dialect = structs.replace(self.dialect, tools_in="argument and system")
            return prompt
        system = _turn("system", SYSTEM) | {"tools": json.dumps([TOOL])}
        if FUNCTION in (prompt := self._render([system, *asking])):
            self.dialect = structs.replace(self.dialect, tools_in="system")
            return prompt
        return ""

    def _find_call(self) -> str:
        before = self.dialect
        for ids, as_text, empty in itertools.product(_IDS, (False, True), ("", None)):
            self.dialect = structs.replace(
                before, writes_calls=True, ids=ids, arguments_as_text=as_text, no_content=empty
            )
            call = self._reply(self._calling())
            # A template that expects text prints a mapping the way Python does.
            is_garbled = repr(ARGUMENTS) in call or '\\"' in call
            if FUNCTION in call and VALUE in call and not is_garbled:
                return call
        self.dialect = before
        return ""

    def _calling(self, count: int = 1, arguments: dict[str, Any] = ARGUMENTS) -> Turn:
        dialect = self.dialect
        function = {
            "name": FUNCTION,
            "arguments": json.dumps(arguments) if dialect.arguments_as_text else arguments,
        }
        calls = [
            {"id": f"{_IDS[dialect.ids][:-1]}{n}", "type": "function", "function": function}
            for n in range(count)
        ]
        return {"role": "assistant", "content": dialect.no_content, "tool_calls": calls}

    def _reply(self, reply: Turn) -> str:
        """What a final assistant message adds to the prompt that asked for it."""
        prompt = self._render([_turn("user", QUESTION)], tools="tool_calls" in reply)
        return unshared(prompt.rpartition(QUESTION)[2], self._after_question(reply))[1]

    def _after_question(self, reply: Turn) -> str:
        turns, tools = [_turn("user", QUESTION), reply], "tool_calls" in reply
        return self._render(turns, tools, generate=False).rpartition(QUESTION)[2]

    def _render(self, turns: list[Turn], tools: bool = False, **options: Any) -> str:
        if self.dialect.needs_thought:
            none = dict.fromkeys(THOUGHT_KEYS, "")
            turns = [none | turn if turn["role"] == "assistant" else turn for turn in turns]
        if self.dialect.parts:
            turns = [in_parts(turn) for turn in turns]
        try:
            return self._template.render(turns, [TOOL] if tools else None, **options)
        except TemplateRefused:
            return ""


def unshared(prompt: str, whole: str) -> tuple[str, str]:
    """What is left of each after their common start, by whole markers and whatever the spacing."""
    if whole.startswith(prompt):
        return "", whole[len(prompt) :]
    ends = 0, 0
    for one, other in zip(_PIECE.finditer(prompt), _PIECE.finditer(whole), strict=False):
        if one[0] != other[0]:
            break
        ends = one.end(), other.end()
    return prompt[ends[0] :].lstrip(), whole[ends[1] :].lstrip()


def _turn(role: str, content: str) -> Turn:
    return {"role": role, "content": content}
