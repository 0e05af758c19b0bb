"""Renders a chat template in the Jinja dialect that Hugging Face defines for them."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2 import ext, meta, nodes, parser, runtime, sandbox, utils

from batchmill.protocol import Refusal, ServiceError

Turn = dict[str, Any]
IMAGE = {"type": "image"}  # an image as chat templates take it
THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking")
MAX_PROMPT_CHARACTERS = 1 << 26  # a template may write the tools again for each message
_OF_A_DICT = frozenset(dir(dict))


class TemplateRefused(Exception):
    """The template raised an error for this conversation."""


class ChatTemplate(Protocol):
    origin: str  # where it was found
    source: str
    tokens: dict[str, str]  # such variables as `bos_token`
    variables: set[str]  # those that it reads

    def render(
        self,
        turns: list[Turn],
        tools: list[dict[str, Any]] | None = None,
        *,
        generate: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        """Raises `TemplateRefused`, and `Refusal` for a prompt that is far too long."""


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks text for training. It changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def in_parts(turn: Turn) -> Turn:
    text = turn["content"]
    return turn | {"content": [{"type": "text", "text": text}]} if isinstance(text, str) else turn


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    if layout.get("indent") is None:
        return json.dumps(value, ensure_ascii=ensure_ascii, **layout)
    # Indenting a deep value makes it hundreds of times longer.
    return _joined(json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value))


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > MAX_PROMPT_CHARACTERS:
            limit = f"the chat template writes over {MAX_PROMPT_CHARACTERS:,} characters"
            raise Refusal(
                f"the prompt is too long: {limit}", param="messages", code="context_length_exceeded"
            )
    return "".join(kept)


class _ChatSandbox(sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's checks would take most of the time, and a key or a flag needs none."""
        kind = type(obj)
        if kind is dict and attribute not in _OF_A_DICT:
            return self.getitem(obj, attribute)
        is_own = kind in (runtime.LoopContext, utils.Namespace) and not attribute.startswith("_")
        if is_own and type(value := getattr(obj, attribute, None)) in (bool, int, str):
            return value
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Some templates keep a list of their own. What they get is made anew for each row."""
        is_queue = type(obj) is list and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)


_JINJA = _ChatSandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
)
_JINJA.filters["tojson"] = _to_json
_JINJA.globals["raise_exception"] = _raise
_JINJA.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)


class JinjaTemplate:
    def __init__(self, sources: dict[str, str], origin: str, tokens: dict[str, str]) -> None:
        """`sources` holds the templates by name."""
        plain = sources.get("default") or next(iter(sources.values()))
        with_tools = sources.get("tool_use", plain)
        self.origin = origin
        self.source = plain if with_tools is plain else plain + with_tools
        self.tokens = tokens
        try:
            self._plain = _JINJA.from_string(plain)
            self._with_tools = (
                self._plain if with_tools is plain else _JINJA.from_string(with_tools)
            )
            self.variables = meta.find_undeclared_variables(_JINJA.parse(self.source))
        except jinja2.TemplateSyntaxError as error:
            where = f"the chat template in {origin}"
            raise ServiceError(f"{where} is malformed at line {error.lineno}: {error}") from None
        for compiled in (self._plain, self._with_tools):
            compiled.globals = dict(compiled.globals)  # every render copies it; a ChainMap is slow
        self._walks_tools = False  # whether it fails unless they are a list
        try:
            self.render([{"role": "user", "content": "Hello"}])
        except TemplateRefused as error:
            self._walks_tools = "NoneType" in str(error)

    def render(
        self,
        turns: list[Turn],
        tools: list[dict[str, Any]] | None = None,
        *,
        generate: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> str:
        offered = tools if tools or not self._walks_tools else []
        fixed = {"messages": turns, "tools": offered, "add_generation_prompt": generate}
        template = self._with_tools if tools else self._plain
        given = {"documents": None} | self.tokens | (variables or {}) | fixed
        try:
            return _joined(template.generate(given))
        except Refusal:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateRefused(str(error)) from error
