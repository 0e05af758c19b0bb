"""What a user's function says of itself: its name, its annotations and its docstring."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar, get_type_hints

T = TypeVar("T")

REMEMBERED = 256

_TITLES = "Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments|Other Parameters"
_SECTION = re.compile(rf"^(?:{_TITLES})(?::|\n-{{3,}}) *\n", re.MULTILINE)
_NUMPY_TITLE = re.compile(r"^\w.*\n-{3,}", re.MULTILINE)
_UNINDENTED = re.compile(r"^\S", re.MULTILINE)
_GOOGLE_ENTRY = re.compile(r"^( +)(\w+) *(?:\(.*?\))? *:(.*(?:\n+\1 +.*)*)", re.MULTILINE)
_NUMPY_ENTRY = re.compile(r"^(\w+(?:, *\w+)*)(?: *:.*)?((?:\n+ +.*)*)", re.MULTILINE)
_SPHINX_FIELD = re.compile(
    r"^:(param|parameter|arg|type) +(?:[^:\n]* )?(\w+):(.*(?:\n +.*)*)\n?", re.MULTILINE
)


class Memo:
    """Bounded, since a program may define a function or a class anew for each row."""

    def __init__(self) -> None:
        self._known: dict[object, Any] = {}

    def get(self, key: object, make: Callable[[], T]) -> T:
        try:
            found: T | None = self._known.pop(key, None)
            hash(key)  # an empty dict pops without hashing
        except TypeError:
            return make()
        self._known[key] = found = make() if found is None else found
        if len(self._known) > REMEMBERED:
            del self._known[next(iter(self._known))]
        return found


def type_key(kind: object) -> object:
    """Unions and literals are equal in any order, but their schemas are not."""
    return kind if isinstance(kind, type) else (kind, repr(kind))


def unwrapped(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function inside any partials, and the arguments that they give it."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    while isinstance(function, partial):
        function, args, kwargs = function.func, function.args + args, function.keywords | kwargs
    return function, args, kwargs


def resolved(annotation: Any, function: Any) -> Any:
    """An annotation with its texts evaluated, or `Any` for none. May raise `NameError`."""
    if annotation is inspect.Signature.empty:
        return Any
    inner = inspect.unwrap(function)
    names = getattr(inner if inspect.isroutine(inner) else type(inner).__call__, "__globals__", {})
    holder = SimpleNamespace(__annotations__={"it": annotation})
    return get_type_hints(holder, names, include_extras=True)["it"]


def read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, in the style of Google, NumPy or Sphinx."""
    found = {name: said for field, name, said in _SPHINX_FIELD.findall(text) if field != "type"}
    text = _SPHINX_FIELD.sub("", text)
    while title := _SECTION.search(text):
        is_numpy = "---" in title[0]
        following = (_NUMPY_TITLE if is_numpy else _UNINDENTED).search(text, title.end())
        end = following.start() if following else len(text)
        section = text[title.end() : end]
        if is_numpy:
            for names, said in _NUMPY_ENTRY.findall(section):
                found |= {name.strip(): said for name in names.split(",")}
        else:
            found |= {name: said for _, name, said in _GOOGLE_ENTRY.findall(section)}
        text = text[: title.start()] + text[end:]
    return text.strip(), {name: " ".join(said.split()) for name, said in found.items()}
