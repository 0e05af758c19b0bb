"""Finding what a `$ref` within a schema stands for."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from batchmill.protocol import excerpt
from batchmill_workers.json_grammar.rules import BadSchema


def target_of(root: Any, reference: str) -> Any:
    pointer = unquote(reference.removeprefix("#"))
    if pointer and not pointer.startswith("/"):
        for node in objects_in(root):
            names = (node.get("$anchor"), node.get("$dynamicAnchor"))
            if pointer in names or node.get("$id") == reference:
                return node
    else:
        with suppress(LookupError, ValueError, TypeError):
            target = root
            for step in pointer.split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
            return target
    raise BadSchema(f"{excerpt(reference)} is not in the schema")


def objects_in(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict):
        yield node
    for each in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from objects_in(each)
