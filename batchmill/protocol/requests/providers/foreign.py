"""Reading another provider's objects so that no field is dropped in silence."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from batchmill.protocol.errors import Refusal, excerpt
from batchmill.protocol.requests.bad_fields import unsupported

T = TypeVar("T")

MAX_TRANSLATED = 50_000  # objects in a line; each costs far more than one that is only checked

_KINDS: dict[type, str] = {str: "a string", dict: "an object", list: "a list", bool: "a boolean"}


def _folded(name: str) -> str:
    return name.replace("_", "").lower()


class Foreign:
    """An object whose fields are each taken once, in camelCase or snake_case. Null is absent."""

    __slots__ = ("_at", "_family", "_fields", "_spellings")

    def __init__(self, fields: Any, at: str = "", family: "list[Foreign] | None" = None) -> None:
        if not isinstance(fields, dict):
            raise Refusal(f"`{at}` must be an object", param=at)
        self._at = at
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._spellings = {_folded(name): name for name in self._fields}
        self._family = [] if family is None else family
        self._family.append(self)
        if len(self._family) > MAX_TRANSLATED:
            raise Refusal(f"the row has over {MAX_TRANSLATED:,} objects to translate", status=413)

    def __contains__(self, name: str) -> bool:
        return self._spelling(name) in self._fields

    def peek(self, name: str) -> Any:
        return self._fields.get(self._spelling(name))

    def take(self, name: str, kind: type = object) -> Any:
        value = self._fields.pop(self._spelling(name), None)
        if value is not None and not isinstance(value, kind):
            raise self.wrong(name, f"must be {_KINDS[kind]}")
        return value

    def need(self, name: str, kind: type = str) -> Any:
        if name not in self:
            raise self.wrong(name, "is missing")
        return self.take(name, kind)

    def pick(self, name: str, table: Mapping[str, T], default: str | None = None) -> T:
        """What `table` has for the field's value, in any letter case."""
        given = self.need(name) if name in self or default is None else default
        if given.lower() not in table:
            advice = f"it is {excerpt(given)!r}, and only {', '.join(table)} can be read"
            raise self.unsupported(name, advice)
        return table[given.lower()]

    def renamed(self, table: Mapping[str, str]) -> dict[str, Any]:
        """The fields that `table` lists, under the names that it gives them."""
        found = {}
        for theirs, ours in table.items():
            if theirs in self and ours not in found:
                found[ours] = self.take(theirs)
        return found

    def rest(self) -> dict[str, Any]:
        fields, self._fields = self._fields, {}
        return fields

    def ignore(self, *names: str) -> None:
        for name in names:
            self.take(name)

    def allow(self, name: str, *no_ops: object, advice: str = "there is no equivalent") -> None:
        """Accept a field only with a value that asks for what happens anyway."""
        if self.take(name) not in (None, *no_ops):
            raise self.unsupported(name, advice)

    def child(self, name: str) -> "Foreign":
        """An absent object is an empty one."""
        return Foreign(self.take(name, dict) or {}, self._place(name), self._family)

    def children(self, name: str) -> Iterator["Foreign"]:
        """A single object counts as a list of one, and a string as an object with that `text`."""
        items = self.take(name)
        if isinstance(items, str | dict):
            items = [items]
        if not isinstance(items, list | None):
            raise self.wrong(name, "must be a list")
        at = self._place(name)
        objects = ({"text": item} if isinstance(item, str) else item for item in items or ())
        return (Foreign(item, f"{at}[{n}]", self._family) for n, item in enumerate(objects))

    def members(self, name: str) -> Iterator[tuple[str, "Foreign"]]:
        """The objects in one whose keys are the user's own, and so keep their spelling."""
        at = self._place(name)
        for key, member in self.need(name, dict).items():
            yield key, Foreign(member, f"{at}.{excerpt(key)}", self._family)

    def refuse_the_rest(self) -> None:
        """Refuse any field that was not taken, here or in an object that came from here."""
        for each in self._family:
            each.refuse_own_rest()

    def close(self) -> None:
        self._family.clear()  # or else only the garbage collector could free the row

    def refuse_own_rest(self) -> None:
        for name, value in self._fields.items():
            if value != []:
                raise self.unsupported(name, "there is no equivalent; remove it")

    def wrong(self, name: str, problem: str) -> Refusal:
        return Refusal(f"`{self._place(name)}` {problem}", param=self._place(name))

    def unsupported(self, name: str, advice: str) -> Refusal:
        return unsupported(self._place(name), advice)

    def _spelling(self, name: str) -> str:
        return name if name in self._fields else self._spellings.get(_folded(name), name)

    def _place(self, name: str) -> str:
        name = self._spelling(name)
        return excerpt(f"{self._at}.{excerpt(name)}", 400) if self._at else excerpt(name)
