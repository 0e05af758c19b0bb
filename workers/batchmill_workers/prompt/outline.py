"""A JSON schema as the outline of its answer, and below that, a line on each field.

Small models follow this far better than the schema's own JSON, and it has fewer tokens. A keyword
that has no place in the outline is written out on its field's line, so no rule is left unsaid.
"""

import json
import re
from collections import Counter
from typing import Any

from batchmill_workers.json_grammar import BadSchema, objects_in, target_of

_INDENT = "  "
_UNSAID = frozenset({"$schema", "$id", "$comment", "$anchor", "$defs", "definitions", "default"})
_JOINTS = {"allOf": " merged with ", "anyOf": " or ", "oneOf": " or "}
_OF_NOTATION = frozenset({"type", "enum", "const", "properties", "$ref", *_JOINTS})
_TYPES = {"boolean": "true or false", "object": "{...}", "array": "[...]"}


def outline_of(schema: Any) -> str:
    return _Outline(schema).text()


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _references_in(node: Any) -> list[str]:
    return [each["$ref"] for each in objects_in(node) if isinstance(each.get("$ref"), str)]


class _Outline:
    """A definition that is used once stands in its place. Any other is named, and follows."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._uses = Counter(_references_in(root))
        self._named: list[str] = []
        self._notes: dict[str, list[str]] = {}  # by the path of their field

    def text(self) -> str:
        parts = [self._notation(self._root, "", "")]
        for reference in self._named:  # which grows meanwhile
            name = _name_of(reference)
            parts.append(f"{name} is {self._notation(self._target(reference), name, '')}")
        lines = [
            f"{path}: " * bool(path) + " ".join(dict.fromkeys(notes))
            for path, notes in self._notes.items()
            if notes
        ]
        return "\n\n".join(filter(None, [*parts, "\n".join(lines)]))

    def _notation(self, node: Any, path: str, indent: str, is_branch: bool = False) -> str:
        if not isinstance(node, dict):
            return "any" if node else "never"
        notes = self._notes.setdefault(path, [])
        left = {key: value for key, value in node.items() if key not in _UNSAID}
        words = [_title_of(left.pop("title", ""), node, path), left.pop("description", "")]
        at = len(notes)
        notations = [self._own_notation(left, path, indent)]
        if isinstance(reference := left.pop("$ref", None), str):
            notations.append(self._referred(reference, path, indent))
        for keyword, joint in _JOINTS.items():
            if any(isinstance(b, dict) and b.keys() & _OF_NOTATION for b in left.get(keyword, ())):
                branches = left.pop(keyword)
                notations.append(
                    joint.join(self._branches(branches, keyword != "allOf", path, indent))
                )
        notation = " and ".join(filter(None, notations)) or "any"
        for reference in _references_in(left):
            self._name(reference)
        rules = ", ".join(f"{key}: {_json(value)}" for key, value in left.items())
        if said := " ".join(filter(None, [*words, rules and f"({rules})"])):
            notes.insert(
                at, f"If {notation}: {said}" if is_branch and "\n" not in notation else said
            )
        return notation

    def _branches(self, branches: list[Any], is_choice: bool, path: str, indent: str) -> list[str]:
        """Where several are objects, each is numbered, since their fields may have one name."""
        nested = [b for b in branches if isinstance(b, dict) and b.keys() & {"properties", "$ref"}]
        are_rivals = is_choice and sum(b != {"type": "null"} for b in branches) > 1
        notations = []
        for number, branch in enumerate(branches, start=1):
            is_numbered = are_rivals and len(nested) > 1 and branch in nested
            place = f"{path} (form {number})".lstrip() if is_numbered else path
            notations.append(self._notation(branch, place, indent, are_rivals and not is_numbered))
        return notations

    def _own_notation(self, left: dict[str, Any], path: str, indent: str) -> str:
        """It takes the keywords that it shows out of `left`."""
        given = left.pop("type", "object" if "properties" in left else [])
        if "const" in left or "enum" in left:
            return " or ".join(
                map(_json, [left.pop("const")] if "const" in left else left.pop("enum"))
            )
        notations = []
        for kind in given if isinstance(given, list) else [given]:
            nested = self._object if kind == "object" else self._array if kind == "array" else None
            notations.append(
                (nested and nested(left, path, indent)) or _TYPES.get(str(kind), str(kind))
            )
        return " or ".join(notations)

    def _object(self, left: dict[str, Any], path: str, indent: str) -> str:
        fields, inner = left.pop("properties", {}), indent + _INDENT
        required = left.pop("required", None)
        required = required if isinstance(required, list) else []
        lines = []
        for name, field in (
            fields | {name: True for name in required if name not in fields}
        ).items():
            place = f"{path}.{name}" if path else name
            # A schema that requires nothing is seldom meant to get an empty answer.
            is_optional = bool(required) and name not in required
            lines.append(f"{inner}{_json(name)}: {self._notation(field, place, inner)}")
            self._notes.setdefault(place, []).extend(["(optional)"] * is_optional)
        if others := left.pop("additionalProperties", False):
            place = f"{path}.*" if path else "*"
            lines.append(f"{inner}<any key>: {self._notation(others, place, inner)}")
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}" if lines else ""

    def _array(self, left: dict[str, Any], path: str, indent: str) -> str:
        first, rest = left.pop("prefixItems", []), left.pop("items", None)
        if isinstance(rest, list):
            first, rest = rest, left.pop("additionalItems", None)
        notations = [self._notation(each, f"{path}[{at}]", indent) for at, each in enumerate(first)]
        notations += [self._notation(rest, f"{path}[]", indent), "..."] if rest else []
        return f"[{', '.join(notations)}]" if notations else ""

    def _referred(self, reference: str, path: str, indent: str) -> str:
        if self._uses[reference] > 1 or reference == "#" or reference in self._named:
            return self._name(reference)
        self._uses[reference] += 1  # in case it leads back to itself
        return self._notation(self._target(reference), path, indent)

    def _name(self, reference: str) -> str:
        if reference != "#" and reference not in self._named:
            self._named.append(reference)
        return _name_of(reference)

    def _target(self, reference: str) -> Any:
        try:
            return target_of(self._root, reference)
        except BadSchema:  # its grammar will be refused for that
            return True


def _name_of(reference: str) -> str:
    return "the whole form again" if reference == "#" else reference.rpartition("/")[2].lstrip("#")


def _title_of(title: str, node: dict[str, Any], path: str) -> str:
    """Pydantic makes one of each field's name and each class's, which tells nothing new."""
    own, name = (re.sub(r"[\W_]", "", text).casefold() for text in (title, path.rpartition(".")[2]))
    is_class = title.isascii() and " " not in title and node.keys() & {"properties", "enum"}
    return "" if is_class or own in ("", name) else f"{title}."
