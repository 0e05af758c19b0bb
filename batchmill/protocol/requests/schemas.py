"""Reading a JSON schema: its fields, and which of them have a closed set of values."""

from collections.abc import Iterator
from typing import Any

WHOLE_ANSWER = "answer"  # the name of an answer that is no object with fields
MAX_DEPTH = 8
MAX_RANGE = 256  # of whole numbers between two bounds, for them to count as a closed set
_MAX_STEPS = 100_000  # references can make a small schema stand for a huge one
_STEP_ITEMS = 16  # so many items or characters count as one more step
_READ = ("$ref", "allOf", "anyOf", "oneOf", "properties", "enum", "type")

Node = dict[str, Any]


class SchemaWalk:
    """Whatever is malformed, too deep or too large is left out, and counts as open."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._steps = 0

    def parts(self, node: object, depth: int = 0) -> Iterator[Node]:
        """A schema, and those that it refers to or combines."""
        if not (isinstance(node, dict) and self._may_step(node, depth)):
            return
        yield node
        for each in (self._target(node), *_listed(node, "allOf", "anyOf", "oneOf")):
            yield from self.parts(each, depth + 1)

    def fields(self, node: object) -> dict[str, Any]:
        """Each field's schema, which has alternatives if several parts name the field."""
        found: dict[str, list[Any]] = {}
        for part in self.parts(node):
            if isinstance(properties := part.get("properties"), dict):
                for name, field in properties.items():
                    found.setdefault(name, []).append(field)
        return {name: {"anyOf": each} for name, each in found.items()}

    def closed_sets(self) -> dict[str, list[Any]]:
        """The values of each top-level field that has a choice among known ones."""
        fields = self.fields(self.root) or {WHOLE_ANSWER: self.root}
        found = {name: self._values(field, 0) or [] for name, field in fields.items()}
        return {name: values for name, values in found.items() if len({*map(repr, values)}) > 1}

    def is_closed(self, node: object, depth: int = 0) -> bool:
        """Whether it is a closed set, or an object of nothing else."""
        if self._values(node, 0) is not None:
            return True
        parts, fields = list(self.parts(node)), self.fields(node)
        return (
            bool(fields)
            and depth < MAX_DEPTH
            and all(part.get("type") in (None, "object", "null") for part in parts)
            and not self.has_other_fields(node)
            and all(self.is_closed(field, depth + 1) for field in fields.values())
        )

    def has_other_fields(self, node: object) -> bool:
        """Whether it asks for fields beyond those that it names."""
        return any(
            part.get(name) not in (None, False)
            for part in self.parts(node)
            for name in ("additionalProperties", "patternProperties")
        )

    def _values(self, node: object, depth: int) -> list[Any] | None:
        if not (isinstance(node, dict) and self._may_step(node, depth)):
            return None
        if listed := [node["const"]] if "const" in node else _listed(node, "enum"):
            if any(isinstance(value, dict | list) for value in listed):
                return None
            self._steps += sum(len(v) for v in listed if isinstance(v, str)) // _STEP_ITEMS**2
            return listed
        if "$ref" in node:
            return self._values(self._target(node), depth + 1)
        if branches := _listed(node, "anyOf", "oneOf") or _listed(node, "allOf")[:1]:
            sets = [self._values(each, depth + 1) for each in branches]
        else:
            kinds = _listed(node, "type") or [node.get("type")]
            sets = [_of_type(kind, node) for kind in kinds[:8]]
            self._steps += sum(len(each or ()) for each in sets) // _STEP_ITEMS
        return None if None in sets else [value for each in sets for value in each or ()]

    def _target(self, node: Node) -> object:
        if not (isinstance(reference := node.get("$ref"), str) and reference.startswith("#/")):
            return None
        target = self.root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target

    def _may_step(self, node: Node, depth: int) -> bool:
        if depth > MAX_DEPTH or self._steps >= _MAX_STEPS:
            self._steps += 1
            return False
        sizes = [len(node[key]) for key in _READ if isinstance(node.get(key), str | list | dict)]
        self._steps += 1 + sum(sizes) // _STEP_ITEMS
        return True


def _listed(node: Node, *keywords: str) -> list[Any]:
    return [each for name in keywords if isinstance(node.get(name), list) for each in node[name]]


def _of_type(kind: object, node: Node) -> list[Any] | None:
    if kind in ("boolean", "null"):
        return [True, False] if kind == "boolean" else [None]
    least, most = _bound(node, "Minimum", 1), _bound(node, "Maximum", -1)
    if kind != "integer" or least is None or most is None or most - least >= MAX_RANGE:
        return None
    return list(range(least, most + 1))


def _bound(node: Node, name: str, inwards: int) -> int | None:
    for keyword, step in ((f"exclusive{name}", inwards), (name.lower(), 0)):
        if type(node.get(keyword)) in (int, float) and node[keyword] % 1 == 0:
            return int(node[keyword]) + step
    return None
