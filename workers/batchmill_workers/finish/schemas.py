"""Refuses a JSON schema that output could not be checked against."""

import functools
import json
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema
from jsonschema import validators

from batchmill.protocol import Refusal, excerpt
from batchmill_workers.limits import Budget, Child, OverBudget, Verdicts, in_a_hurry

Schema = dict[str, Any] | str

# Both are for all the schemas of a row together.
MAX_SCHEMA_CHARACTERS = 1 << 22
SCHEMA_SECONDS = 10.0

_DATA = ("const", "default", "enum", "examples")
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")

_of_rows, _of_schemas = Verdicts(), Verdicts()


def check_schema(schema: Schema, param: str) -> None:
    check_schemas({param: schema})


def check_schemas(schemas: dict[str, Schema]) -> None:
    """Refuse a schema that output could not be checked against. The keys say where each stands."""
    texts, size = {}, 0
    for param, schema in schemas.items():
        texts[param] = text = schema if isinstance(schema, str) else text_of(schema)
        if (size := size + len(text)) > MAX_SCHEMA_CHARACTERS:
            limit = f"{MAX_SCHEMA_CHARACTERS:,} characters"
            raise Refusal(f"`{param}` takes the row's schemas over {limit}", param=param)
    if texts and (problem := _of_rows.problem(repr(texts), lambda: _first_problem(texts))):
        param, _, what = problem.partition("\0")
        raise Refusal(f"`{param}` {what}", param=param)


def _handler() -> Callable[..., Any]:
    return operator.call


child = Child(_handler)


def run(budget: Budget, work: Callable[..., Any], *arguments: Any) -> Any:
    """Long work would hold this process's interpreter, and could fill its memory."""
    if in_a_hurry():
        return budget.run(lambda: work(*arguments))
    return child.call(budget, work, *arguments)


def text_of(schema: Schema) -> str:
    """Text is written anew, since an escape in it could hide a keyword."""
    return json.dumps(json.loads(schema) if isinstance(schema, str) else schema, ensure_ascii=False)


def _first_problem(texts: dict[str, str]) -> str | None:
    budget = Budget(SCHEMA_SECONDS)
    for param, text in texts.items():
        try:
            problem = _of_schemas.problem(text, functools.partial(run, budget, _problem, text))
        except OverBudget as how:
            limit = f"a row's schemas get {SCHEMA_SECONDS:g} s of CPU time"
            problem = f"cannot be checked: it {how} ({limit}); make it smaller"
        if problem:
            return f"{param}\0{problem}"
    return None


def _problem(text: str) -> str | None:
    try:
        schema = json.loads(text)
        json.dumps(schema, ensure_ascii=False).encode()
        # Without a format checker: Python's `re` refuses patterns that JSON Schema allows.
        dialect_of(schema).check_schema(schema, format_checker=None)
        outside = next((to for to in _references(schema) if not to.startswith("#")), None)
    except jsonschema.SchemaError as error:
        place, problem = excerpt(error.json_path), excerpt(error.message, 200)
        return f"is not a valid JSON schema, at {place}: {problem}"
    except UnicodeEncodeError:
        return "holds a lone surrogate, which is not text"
    except RecursionError:
        return "is nested too deeply"
    except (ValueError, TypeError, AttributeError) as error:
        return f"is not a JSON schema: {excerpt(str(error))}"
    if outside is not None:
        return f"refers to {excerpt(outside)}; only references within the schema (#...) work"
    return None


def _references(node: Any, names: bool = False) -> Iterator[str]:
    """`names` is set where an object's keys are the user's own, and not keywords."""
    if isinstance(node, list):
        for item in node:
            yield from _references(item)
    elif isinstance(node, dict):
        for key, value in node.items():
            if key in ("$ref", "$dynamicRef") and isinstance(value, str):
                yield value
            elif names or key not in _DATA:
                yield from _references(value, not names and key in _NAMED)


def dialect_of(schema: Any) -> Any:
    return validators.validator_for(schema, default=jsonschema.Draft202012Validator)
