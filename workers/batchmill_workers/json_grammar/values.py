"""The rules for the values that a schema allows. An object's keys come in the schema's order."""

from fractions import Fraction
from typing import Any

from batchmill_workers.json_grammar.formats import FORMATS
from batchmill_workers.json_grammar.numbers import Bound, number_rule, spellings_of
from batchmill_workers.json_grammar.references import target_of
from batchmill_workers.json_grammar.rules import (
    EMPTY,
    MAX_WHITE_SPACE,
    BadSchema,
    Expression,
    Rules,
    either,
    literal,
    repeated,
    series,
)
from batchmill_workers.json_grammar.strings import StringRules

MAX_VARIANTS = 256  # where several `anyOf` multiply; past it, the later ones are left open
MAX_COUNT = 1 << 20  # of items; a higher bound is left open

Parts = list[dict[str, Any]]  # schemas that all hold for one value

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_TYPE_OF = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_STRING, _OPEN = {"type": "string"}, {"additionalProperties": True}
# With one of these, an object is meant to have, or may need, fields beyond those that it lists.
_OF_OTHER_FIELDS = (
    *("additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "if", "not", "$dynamicRef"),
)
_DATA = ("const", "default", "enum", "examples")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = (
    *("pattern", "format", "minLength", "maxLength", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)


def grammar_of(schema: Any, spaced: bool = True) -> str:
    """Raises `BadSchema`. Without `spaced`, no white space stands between the tokens."""
    values = _ValueRules(schema, spaced)
    # Strictly, a schema with no `type` also allows a bare text, which has none of its fields.
    has_fields = isinstance(schema, dict) and "properties" in schema and "type" not in schema
    if (root := values.of([schema, *[{"type": "object"}] * has_fields])) is None:
        raise BadSchema("no answer can fit the schema")
    return values.rules.text(root)


def without_bounds(node: Any, names: bool = False) -> Any:
    """For arguments in tags, which only xgrammar can read: without what it takes too narrowly."""
    if isinstance(node, list):
        return [without_bounds(each) for each in node]
    if not isinstance(node, dict):
        return node
    if names:
        return {name: without_bounds(each) for name, each in node.items()}
    return ({"items": {}} if node.get("type") == "array" else {}) | {
        key: value if key in _DATA else without_bounds(value, key in _NAMED)
        for key, value in node.items()
        if key not in _BOUNDS
    }


class _ValueRules:
    def __init__(self, root: Any, spaced: bool) -> None:
        self.rules = Rules()
        self._root = root
        self._strings = StringRules(self.rules)
        self._space = self.rules.shared(rf"[ \n\r\t]{{0,{MAX_WHITE_SPACE}}}") if spaced else ""
        self._comma = f'{self._space} "," {self._space}'
        # Up to draft 7, a `$ref` hides the keywords beside it, and there are no `prefixItems`.
        self._is_old = isinstance(root, dict) and "draft-0" in str(root.get("$schema"))

    def of(self, schemas: list[Any]) -> Expression:
        """For a value that fits all of them."""
        if any(each is False for each in schemas):
            return None
        nodes = {id(each): each for each in schemas if isinstance(each, dict) and each}
        return self.rules.named(
            frozenset(nodes),
            lambda: either(map(self._of_parts, self._variants([[]], list(nodes.values())))),
        )

    def _variants(self, variants: list[Parts], nodes: list[Any]) -> list[Parts]:
        """Each way to fit the nodes too, with references followed and branches chosen."""
        for node in nodes:
            if not isinstance(node, dict):
                variants = [] if node is False else variants
                continue
            done = [parts for parts in variants if any(part is node for part in parts)]
            if len(done) == len(variants):
                continue
            variants = [parts for parts in variants if not any(part is node for part in parts)]
            variants = done + self._with_node(variants, node)
        return variants

    def _with_node(self, variants: list[Parts], node: dict[str, Any]) -> list[Parts]:
        targets = [target_of(self._root, node["$ref"])] if isinstance(node.get("$ref"), str) else []
        if targets and self._is_old:
            return self._variants(variants, targets)
        variants = [[*parts, node] for parts in variants]
        variants = self._variants(variants, [*targets, *node.get("allOf", ())])
        for branches in filter(None, (node.get("anyOf"), node.get("oneOf"))):
            if len(variants) == 1 or len(variants) * len(branches) <= MAX_VARIANTS:
                variants = [
                    parts for each in branches for parts in self._variants(variants, [each])
                ]
            else:
                variants = [[*parts, _OPEN] for parts in variants]
        return variants

    def _of_parts(self, parts: Parts) -> Expression:
        types = set(_TYPES)
        for given in _each(parts, "type"):
            names = [given] if isinstance(given, str) else given
            types &= {*_TYPES} if "any" in names else {*names, *["integer"] * ("number" in names)}
        if listed := [*([value] for value in _each(parts, "const")), *_each(parts, "enum")]:
            fitting = (v for v in listed[0] if all(v in others for others in listed[1:]))
            return either(self._constant(value) for value in fitting if _type_of(value) in types)
        return either(
            [
                self._object(parts) if "object" in types else None,
                self._array(parts) if "array" in types else None,
                self._string(parts) if "string" in types else None,
                self._number(parts, "number" not in types) if "integer" in types else None,
                '("true" | "false")' if "boolean" in types else None,
                '"null"' if "null" in types else None,
            ]
        )

    def _constant(self, value: Any) -> Expression:
        if isinstance(value, dict):
            members = (self._member(self._constant(k), self._constant(v)) for k, v in value.items())
            return self._within("{}", self._comma.join(f" {each} " for each in members))
        if isinstance(value, list):
            return self._within("[]", self._comma.join(f" {self._constant(v)} " for v in value))
        return either(map(literal, spellings_of(value)))

    def _string(self, parts: Parts) -> Expression:
        least, most = _counts(parts, "Length")
        known = [f"^(?:{FORMATS[name]})$" for name in _each(parts, "format") if name in FORMATS]
        if patterns := [*_each(parts, "pattern"), *known]:
            return self._strings.matching(patterns[0], least, most)
        return self._strings.of_length(least, most)

    def _number(self, parts: Parts, whole: bool) -> Expression:
        low, negated = _bound(parts, "Minimum", 1), _bound(parts, "Maximum", -1)
        step = max((Fraction(str(each)) for each in _each(parts, "multipleOf")), default=None)
        limits = (whole, low, negated and -negated, step)
        return self.rules.named(limits, lambda: number_rule(self.rules, *limits))

    def _array(self, parts: Parts) -> Expression:
        layouts = [self._items_of(part) for part in parts]
        least, most = _counts(parts, "Items")
        size = max((len(first) for first, _ in layouts), default=0)
        size = size if most is None else min(size, most)
        others = [rest for _, rest in layouts]
        items = [
            self.of([first[at] if at < len(first) else rest for first, rest in layouts])
            for at in range(size)
        ] or [self.of(others)]
        if any(_each(parts, "uniqueItems")) and not size and (count := self._count_of(others)):
            most = count if most is None else min(most, count)
        if most is not None and most < least:
            return None
        left = None if most is None else max(most - len(items), 0)
        rest = repeated(series(self._comma, self.of(others)), max(least - len(items), 0), left)
        for at in range(len(items) - 1, 0, -1):
            rest = either([series(self._comma, items[at], rest), EMPTY if least <= at else None])
        filled = None if most == 0 else self._within("[]", series(items[0], rest))
        return either([filled, None if least else self._within("[]", "")])

    def _count_of(self, schemas: list[Any]) -> int | None:
        """How many values fit, at most, if they are listed."""
        sizes = [min(map(len, _each(p, "enum")), default=0) for p in self._variants([[]], schemas)]
        return sum(sizes) if all(sizes) else None

    def _items_of(self, part: dict[str, Any]) -> tuple[list[Any], Any]:
        """The schemas of an array's first items, and that of the rest."""
        if isinstance(items := part.get("items", True), list):
            return items, part.get("additionalItems", True)
        return [] if self._is_old else part.get("prefixItems", []), items

    def _object(self, parts: Parts) -> Expression:
        lists = [names for names in _each(parts, "required") if isinstance(names, list)]
        required = dict.fromkeys(name for names in lists for name in names)
        listed = [*dict.fromkeys(name for each in _each(parts, "properties") for name in each)]
        members = {
            name: self._member(self._constant(name), self.of([_field(p, name) for p in parts]))
            for name in (*listed, *required)
        }
        least, most = _counts(parts, "Properties")
        # Free to add fields of its own, a small model pads every answer with them.
        is_open = not listed or least > len(members) or _says_more(parts)
        optional = [name for name in members if name not in required]
        extra = self._extra_member(parts, optional) if is_open else None
        if most is not None and most < max(least, len(required)):
            return None
        fewest, room = max(least - len(members), 0), None if most is None else most - len(required)
        # From the last field back: what may follow an earlier field, and what may come first.
        more = series(self._comma, extra)
        after = repeated(more, fewest, room)
        first = series(extra, repeated(more, max(fewest - 1, 0), room and room - 1))
        first = None if room == 0 else first
        for name, member in reversed(members.items()):
            skips = name not in required
            first = either([series(member, after), first if skips else None])
            after = either([series(self._comma, member, after), after if skips else None])
            first, after = first and self.rules.shared(first), after and self.rules.shared(after)
        empty = None if required or least else self._within("{}", "")
        return either([self._within("{}", first), empty])

    def _extra_member(self, parts: Parts, optional: list[str]) -> Expression:
        """One that the schema does not name. Under an optional name, it would escape its schema."""
        rest = [_field(part, None) for part in parts]
        patterned = next((part for part in parts if part.get("patternProperties")), {})
        options = [
            self._member(self._strings.matching(pattern), self.of([*rest, schema]))
            for pattern, schema in patterned.get("patternProperties", {}).items()
        ]
        if value := self.of([*rest, patterned.get("additionalProperties", True)]):
            names = _each(parts, "propertyNames")
            key = self.of([_STRING, *names]) if names else self._strings.other_than(optional)
            options.append(self._member(key, value))
        return self.rules.shared(found) if (found := either(options)) else None

    def _member(self, key: Expression, value: Expression) -> Expression:
        return series(key, self._space, '":"', self._space, value)

    def _within(self, brackets: str, inside: Expression) -> Expression:
        start, end = map(literal, brackets)
        return series(start, self._space, inside, inside and self._space, end)


def _each(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _says_more(parts: Parts) -> bool:
    return any(
        part.get(keyword, False) is not False for part in parts for keyword in _OF_OTHER_FIELDS
    )


def _field(part: dict[str, Any], name: str | None) -> Any:
    """What one schema asks of a field, unless that depends on a pattern."""
    if name in part.get("properties", ()):
        return part["properties"][name]
    return True if part.get("patternProperties") else part.get("additionalProperties", True)


def _counts(parts: Parts, of: str) -> tuple[int, int | None]:
    least = int(max(_each(parts, f"min{of}"), default=0))
    most = int(min(_each(parts, f"max{of}"), default=MAX_COUNT))
    return min(least, MAX_COUNT), most if most < MAX_COUNT else None


def _bound(parts: Parts, name: str, sign: int) -> Bound | None:
    """The tightest, as a lower bound. In draft 4, `exclusiveMinimum` is a boolean."""
    found = [
        (
            sign * Fraction(str(part[key])),
            key != name.lower() or part.get(f"exclusive{name}") is True,
        )
        for part in parts
        for key in (name.lower(), f"exclusive{name}")
        if type(part.get(key)) in (int, float)
    ]
    return Bound(*max(found)) if found else None


def _type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("number" if value % 1 else "integer")
