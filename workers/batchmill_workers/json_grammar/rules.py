"""The rules of a grammar, and the pieces that their bodies are made of."""

import json
from collections.abc import Callable, Hashable, Iterable

# Bounded, because a model that may write white space for ever sometimes does.
MAX_WHITE_SPACE = 64
EMPTY = '""'

Expression = str | None  # None matches no text at all


class BadSchema(Exception):
    """No answer could be written for it, or checked against it."""


class Rules:
    def __init__(self) -> None:
        self._names: dict[Hashable, Expression] = {}
        self._bodies: dict[str, str] = {}

    def named(self, key: Hashable, build: Callable[[], Expression]) -> Expression:
        """The rule for a key, which is built once. While it is built, it can refer to itself."""
        if key not in self._names:
            name = self._names[key] = self.reserve()
            if (body := build()) is None:
                self._names[key] = None
            else:
                self.define(name, body)
        return self._names[key]

    def shared(self, body: str) -> str:
        return self.named(body, lambda: body) or ""

    def reserve(self) -> str:
        """Until it is defined, it matches only what JSON never holds."""
        self._bodies[name := f"r{len(self._bodies)}"] = r"[\x01]"
        return name

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def text(self, root: str) -> str:
        lines = (f"{name} ::= {body}\n" for name, body in self._bodies.items())
        return f"root ::= {root}\n{''.join(lines)}"


def literal(text: str) -> str:
    """`text` is part of a JSON text, so it has no control characters."""
    return json.dumps(text, ensure_ascii=False)


def either(options: Iterable[Expression]) -> Expression:
    possible = list(dict.fromkeys(filter(None, options)))
    return f"({' | '.join(possible)})" if possible[1:] else next(iter(possible), None)


def series(*parts: Expression) -> Expression:
    return None if None in parts else " ".join(filter(None, parts)) or EMPTY


def repeated(part: Expression, least: int, most: int | None) -> Expression:
    if most is not None and most < least:
        return None
    if part is None or most == 0:
        return None if least else EMPTY
    if (least, most) == (0, None):
        return f"({part})*"
    return f"({part}){{{least},{'' if most is None else most}}}"
