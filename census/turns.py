"""What a model would write, by its template's own rendering. It uses nothing of the profile."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from batchmill_workers.profile import THOUGHT_KEYS, JinjaTemplate, TemplateRefused, in_parts

QUESTION, ANSWER, THOUGHT = "When is high water?", "At noon, 12:05.", "Let me check the table."
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# The switches by which templates turn reasoning on. Each ignores those of the others.
THINKING = {"enable_thinking": True, "thinking": True}
EFFORT = THINKING | {"reasoning_effort": "high"}  # which some do not take
_TEXT = {"type": "string"}
_TYPES: dict[str, dict[str, Any]] = {
    "harbour": _TEXT,
    "channel": _TEXT,
    "days": {"type": "integer"},
    "tidal": {"type": "boolean"},
    "ships": {"type": "array", "items": _TEXT},
    "depth": {"type": "object"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks it up.",
            "parameters": {
                "type": "object",
                "properties": {k: {"description": k} | kind for k, kind in _TYPES.items()},
                "required": ["harbour"],
            },
        },
    }
    for name in ("tide_times", "berths")
]

Call = tuple[str, dict[str, Any]]

# A template comes with no tokenizer, so the tokens are taken to be what is usual for their shape.
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s]+>|<[a-z_]+\|>|\[/?[A-Z_]{3,}\]|\[\|\w+\|\]"
    r"|<(?:start|end|beginning)_of_\w+>"
    r"|<SPECIAL_\d+>|<seed:[be]os>|<sep>|\[e~\[|\]~!?b[\[\]]|\]<\]\w+\[>\[|</?s>"
)
_ADDED = re.compile(r"</?(?:\w+[:|])?(?:think|tool_calls?)(?::\w+)?>")
_THINKS = re.compile(r"(?i)think|thought|reasoning steps")
_OPENS = re.compile(
    r"(?i)(?:<[^/<>]*think[^<>]*>(?<!END_THINKING\|>)|<\|open\|>think<\|sep\|>|steps:)\s*\Z"
)
_NO_THOUGHT = re.compile(r"\s*(?:<think>\s*)?</think>")


class Writer:
    def __init__(self, source: str) -> None:
        self.source = source
        self._template = JinjaTemplate({"default": source}, "the census", TOKENS)

    def write_folder(self, folder: Path, more_tokens: list[str]) -> None:
        calls = [("berths", {"harbour": "a"})] * 2
        seen = [self.source, *more_tokens, *TOKENS.values()]
        for reply in self._replies(ANSWER, THOUGHT, calls):
            seen += [self._render([reply], TOOLS, on, generate=True) for on in (THINKING, EFFORT)]
        text = " ".join(seen)
        tokens = dict.fromkeys(_ADDED.findall(text), False)
        tokens |= dict.fromkeys((t for t in _SPECIAL.findall(text) if "{" not in t), True)
        added = {n: {"content": t, "special": s} for n, (t, s) in enumerate(sorted(tokens.items()))}
        folder.mkdir()
        (folder / "chat_template.jinja").write_text(self.source, "utf-8")
        config = TOKENS | {"added_tokens_decoder": added}
        (folder / "tokenizer_config.json").write_text(json.dumps(config), "utf-8")

    def turn(
        self, content: str, thought: str, calls: list[Call], variables: dict[str, Any]
    ) -> tuple[str, str] | None:
        """The text after the prompt, and the reasoning in it. None if the template lacks a form."""
        tools = TOOLS if calls else None
        prompt = self._render([], tools, variables, generate=True)
        is_open = bool(_OPENS.search(prompt))
        for reply in self._replies(content, THOUGHT if is_open else thought, calls):
            whole = self._render([reply], tools, variables, generate=False)
            shown = [content, *(str(arguments["harbour"])[:5] for _, arguments in calls)]
            if not whole or not all(part in whole for part in shown) or "{'harbour" in whole:
                continue
            if '\\"harbour\\"' in whole:  # it has written JSON text as JSON once more
                continue
            rest = _beyond(prompt, whole)
            if THOUGHT in whole and is_open:
                return whole[whole.index(THOUGHT) :], THOUGHT
            if THOUGHT in whole:
                return (
                    (rest, THOUGHT) if whole.endswith(rest) and _is_start(prompt, whole) else None
                )
            if is_open and prompt.rstrip().endswith("<think>"):  # it only drops past reasoning
                return f"{THOUGHT}\n</think>\n\n{_NO_THOUGHT.sub('', rest, 1).lstrip()}", THOUGHT
            return None if thought or is_open else (rest, "")
        return None

    def _replies(self, content: str, thought: str, calls: list[Call]) -> Iterator[dict[str, Any]]:
        thoughts = [dict.fromkeys(THOUGHT_KEYS, thought)]
        thoughts = thoughts if thought else [{}, *thoughts]
        for as_text, empty, said in product((False, True), ("", None), thoughts):
            reply: dict[str, Any] = {"role": "assistant", "content": content or empty, **said}
            if calls:
                reply["tool_calls"] = [
                    {
                        "id": f"functions.{name}:{n}"
                        if "section_begin" in self.source
                        else f"k3x9q7w1{n}",
                        "type": "function",
                        "function": {
                            "name": name,
                            "arguments": json.dumps(a, ensure_ascii=False) if as_text else a,
                        },
                    }
                    for n, (name, a) in enumerate(calls)
                ]
            yield reply

    def _render(
        self, replies: list[Any], tools: Any, variables: dict[str, Any], *, generate: bool
    ) -> str:
        """What follows the question."""
        turns = [{"role": "user", "content": QUESTION}, *replies]
        for shown in (turns, [*map(in_parts, turns)]):
            with suppress(TemplateRefused):
                text = self._template.render(shown, tools, generate=generate, variables=variables)
                if QUESTION in text:
                    return text.rpartition(QUESTION)[2]
        return ""


def _shared(prompt: str, whole: str) -> tuple[int, int]:
    """How far the two agree, in each, by whole markers and words and whatever the spacing."""
    piece = re.compile(r"<[^<>\s]*>|\w+|\S")
    ends = 0, 0
    for one, other in zip(piece.finditer(prompt), piece.finditer(whole), strict=False):
        if one[0] != other[0]:
            break
        ends = one.end(), other.end()
    return ends


def _is_start(prompt: str, whole: str) -> bool:
    return whole.startswith(prompt) or not _THINKS.search(prompt[_shared(prompt, whole)[0] :])


def _beyond(prompt: str, whole: str) -> str:
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    in_prompt, in_whole = _shared(prompt, whole)
    rest = whole[in_whole:]
    return (_NO_THOUGHT.sub("", rest, 1) if "</think>" in prompt[in_prompt:] else rest).lstrip()
