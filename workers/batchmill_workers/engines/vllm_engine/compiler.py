"""Turns the schemas in a grammar into rules, and compiles it on trial, as vLLM's engine will.

It runs in a `Child`, without vLLM.
"""

import json
import re
from typing import Any

import xgrammar

from batchmill.protocol import excerpt
from batchmill_workers.json_grammar import MAX_WHITE_SPACE, BadSchema, grammar_of, without_bounds

# Most of a compile is work for each token of the vocabulary, so a sample of them shows its cost.
SAMPLED_ONE_IN = 64
_CACHE_BYTES = 64 << 20  # as in the engine, a rule that many grammars share is compiled once
_SOURCE_LINE = re.compile(r"\[[\d:]+\] \S+:\d+: (?:Check failed: .*? is false: )?")


class TrialCompiler:
    def __init__(self, vocabulary: list[bytes], spaced: bool) -> None:
        self._spaced = spaced
        sample = [b"" if at % SAMPLED_ONE_IN else token for at, token in enumerate(vocabulary)]
        self._sampled, self._whole = map(_compiler, (sample, vocabulary))

    def __call__(self, kind: str, text: str) -> tuple[str, str | None]:
        """The text for the engine, and why it does not compile. `json` becomes a `grammar`."""
        try:
            if kind == "json":
                kind, text = "grammar", grammar_of(json.loads(text), self._spaced)
            elif kind == "structural_tag":
                text = json.dumps(self._with_rules(_in_formats(json.loads(text))))
        except BadSchema as error:
            return "", str(error)
        except RecursionError:
            return "", "it is nested too deeply"
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            return "", f"it is malformed ({excerpt(repr(error))})"  # as a row's own tag can be
        # The sample may lack a token that the grammar names.
        return text, _problem(self._sampled, kind, text) and _problem(self._whole, kind, text)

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


def _compiler(vocabulary: list[bytes]) -> Any:
    tokens = xgrammar.TokenizerInfo(vocabulary, stop_token_ids=[0])
    return xgrammar.GrammarCompiler(tokens, max_threads=1, cache_limit_bytes=_CACHE_BYTES)


def _problem(compiler: Any, kind: str, text: str) -> str | None:
    try:
        getattr(compiler, f"compile_{kind}")(text)
    except MemoryError:
        raise
    except Exception as error:  # xgrammar raises all kinds
        if "bad_alloc" in str(error):
            raise MemoryError from None
        cause = _SOURCE_LINE.sub("", str(error)[:1000]) or type(error).__name__
        return excerpt(" ".join(cause.split()), 200)
    return None
