"""Checks a value against a JSON schema, within a row's budget and with no network."""

import functools
import itertools
import json
import tracemalloc
from collections.abc import Hashable, Iterator
from fractions import Fraction
from typing import Any

import referencing
import regex  # type: ignore[import-untyped]
import structlog
from jsonschema import ValidationError, exceptions, validators

from batchmill.protocol import ServiceError, excerpt
from batchmill_workers.finish.schemas import Schema, child, dialect_of, run, text_of
from batchmill_workers.json_grammar import has_format, python_pattern
from batchmill_workers.limits import QUICK_SECONDS, Budget, NotQuick, Verdicts, in_a_hurry

log = structlog.get_logger()

_CACHED_CHARACTERS = 1 << 15
_PATTERN_BYTES = 1 << 20  # what a schema's compiled patterns may take in this process

_of_matching, _of_patterns = Verdicts(), Verdicts()


def mismatch_of(value: Any, schema: Schema, budget: Budget) -> str | None:
    """Why the value does not fit, if it does not. A check that cannot finish has shown no fit."""
    text = ""
    try:
        text = budget.run(lambda: text_of(schema))
        with _of_matching.on(text).noting_slowness():
            if '"pattern' in text and _of_patterns.problem(
                text, lambda: child.call(budget, _why_unstoppable, text)
            ):
                return child.call(budget, _first_error, value, text) or None
            return run(budget, _first_error, value, text) or None
    except (NotQuick, ServiceError):
        raise
    except Exception as error:
        verdict, cause = _of_matching.on(text), f"{type(error).__name__}: {excerpt(str(error))}"
        if verdict.problem is None:  # once for a schema, which a million rows may share
            log.warning("schema_match_failed", schema=excerpt(text), cause=cause)
        verdict.problem = cause
        return f"it could not be checked against the schema ({cause})"


def _why_unstoppable(text: str) -> str | None:
    """Why only a child may match this schema's patterns. Finding out compiles them."""
    objects: list[dict[str, Any]] = []
    json.loads(text, object_hook=objects.append)
    if any("patternProperties" in each for each in objects):
        return "for `unevaluatedProperties`, jsonschema would use `re`, which has no time limit"
    patterns = [each["pattern"] for each in objects if isinstance(each.get("pattern"), str)]
    regex.purge()
    tracemalloc.start()
    try:
        for pattern in set(patterns):
            regex.compile(python_pattern(pattern))
        return "they are large" if tracemalloc.get_traced_memory()[1] > _PATTERN_BYTES else None
    except (regex.error, ValueError) as error:  # in a `default`, say, where it does no harm
        return str(error)
    finally:
        tracemalloc.stop()


def _first_error(value: Any, text: str) -> str:
    validator = _cached_validator if len(text) <= _CACHED_CHARACTERS else _validator
    error = exceptions.best_match(itertools.islice(validator(text).iter_errors(value), 1))
    if error is None:
        return ""
    place = excerpt(error.json_path.removeprefix("$").removeprefix("."))
    problem = error.message.replace(shown := repr(error.instance), excerpt(shown), 1)
    return f"`{place}`: " * bool(place) + excerpt(problem, 300)


def _validator(text: str) -> Any:
    def one_dialect(node: dict[str, Any]) -> dict[str, Any]:
        """Or jsonschema would bring its stock checks back, wherever it meets the keyword."""
        is_keyword = isinstance(uri := node.get("$schema"), str) and "json-schema.org" in uri
        return {k: v for k, v in node.items() if k != "$schema"} if is_keyword else node

    kind = _extended(dialect_of(json.loads(text)))
    return kind(json.loads(text, object_hook=one_dialect), registry=referencing.Registry())


_cached_validator = functools.lru_cache(maxsize=256)(_validator)


@functools.cache
def _extended(dialect: Any) -> Any:
    checks = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "format": _format,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
    }
    return validators.extend(dialect, checks)  # type: ignore[no-untyped-call]


def _finds(pattern: str, text: str) -> bool:
    r"""The stock checks use `re`, which cannot be stopped and lacks such classes as \p{L}."""
    try:
        timeout = QUICK_SECONDS if in_a_hurry() else None
        return bool(regex.search(python_pattern(pattern), text, timeout=timeout))
    except TimeoutError:
        raise NotQuick from None


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _finds(pattern, value):
        yield ValidationError(f"{value!r} does not match the pattern {pattern}")


def _pattern_properties(
    validator: Any, patterns: dict[str, Any], value: Any, _: Any
) -> Iterator[ValidationError]:
    for name in value if isinstance(value, dict) else ():
        for pattern, schema in patterns.items():
            if _finds(pattern, name):
                yield from validator.descend(value[name], schema, path=name)


def _additional_properties(
    validator: Any, schema: Any, value: Any, around: Any
) -> Iterator[ValidationError]:
    listed, patterns = around.get("properties", ()), around.get("patternProperties", ())
    for name in value if isinstance(value, dict) else ():
        if name in listed or any(_finds(pattern, name) for pattern in patterns):
            continue
        if schema is False:
            yield ValidationError(f"the schema has no field {name!r}")
        else:
            yield from validator.descend(value[name], schema, path=name)


def _format(_: Any, name: str, value: Any, __: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not has_format(value, name):
        yield ValidationError(f"{value!r} is not a valid {name}")


def _multiple_of(_: Any, step: float, value: Any, __: Any) -> Iterator[ValidationError]:
    """As the numbers are written. In binary, 19.99 is no multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(_: Any, wanted: Any, value: Any, __: Any) -> Iterator[ValidationError]:
    """The stock check compares each object with every other, too slowly for a long answer."""
    if wanted and isinstance(value, list) and len({*map(_hashable, value)}) < len(value):
        yield ValidationError("it has an item twice")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(each)) for key, each in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return repr(value)  # so that true is not 1, and no row can choose numbers whose hashes collide
