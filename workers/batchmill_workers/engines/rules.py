"""Turns the schemas in a grammar into rules, which bar no valid answer. It runs in a `Child`."""

import json
from typing import Any

from batchmill.protocol import excerpt
from batchmill_workers.json_grammar import MAX_WHITE_SPACE, BadSchema, grammar_of, without_bounds


class RuleWriter:
    def __init__(self, spaced: bool = True) -> None:
        self._spaced = spaced

    def __call__(self, kind: str, text: str) -> tuple[str, str | None]:
        """The text for the engine, or why there is none. `json` becomes a `grammar`."""
        try:
            if kind == "json":
                text = grammar_of(json.loads(text), self._spaced)
            elif kind == "structural_tag":
                text = json.dumps(self._with_rules(_in_formats(json.loads(text))))
        except BadSchema as error:
            return "", str(error)
        except RecursionError:
            return "", "it is nested too deeply"
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            return "", f"it is malformed ({excerpt(repr(error))})"  # as a row's own tag can be
        return text, None

    def _with_rules(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._with_rules(each) for each in node]
        if not isinstance(node, dict):
            return node
        if node.get("type") != "json_schema":
            return {key: self._with_rules(value) for key, value in node.items()}
        if node.get("style", "json") == "json" and not (
            node.get("any_order") or node.get("excludes")
        ):
            return {"type": "grammar", "grammar": grammar_of(node["json_schema"], self._spaced)}
        return node | {
            "json_schema": without_bounds(node["json_schema"]),
            "max_whitespace_cnt": node.get("max_whitespace_cnt") or MAX_WHITE_SPACE,
        }


def _in_formats(tag: dict[str, Any]) -> dict[str, Any]:
    """vLLM also takes xgrammar's older form of a tag, which lists `structures`."""
    if "structures" not in tag:
        return tag
    tags = [
        {"type": "tag", "begin": each["begin"], "end": each["end"]}
        | {"content": {"type": "json_schema", "json_schema": each["schema"]}}
        for each in tag["structures"]
    ]
    whole = {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
    return {"type": "structural_tag", "format": whole}
