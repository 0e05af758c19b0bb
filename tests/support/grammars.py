"""What the engine's grammar lets a model write, and the verdict on it. No engine is needed."""

import functools
import json

from batchmill.config import ModelConfig
from batchmill.inputs import with_schema
from batchmill.protocol import Row
from tests.support.queue import MODEL

HELLO = [{"role": "user", "content": "Answer in JSON."}]


@functools.cache
def preflight():
    from batchmill_workers.offline import Preflight

    return Preflight(ModelConfig(MODEL))


def request_for(schema):
    return {"messages": HELLO} | with_schema(None, schema)


def can_write(request, answer):
    """Whether the grammar that the engine gets for this request lets a model write the answer.

    A `json` grammar is compiled as vLLM does by default. A refused request raises.
    """
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string

    plan = preflight().plan(Row(0, 1, "a", json.dumps(request).encode()))
    ((kind, text),) = plan.sampling.structure.items()
    build = {
        "json": xgrammar.Grammar.from_json_schema,
        "structural_tag": xgrammar.Grammar.from_structural_tag,
        "regex": xgrammar.Grammar.from_regex,
        "grammar": xgrammar.Grammar.from_ebnf,
    }[kind]
    answer = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
    return _is_grammar_accept_string(build(text), answer)


def flags_of(request, answer):
    """The flags that `batchmill parse` gives the answer."""
    from batchmill_workers.offline import finish_line

    line = json.dumps({"model": MODEL, "raw": json.dumps(answer), "request": request})
    return list(finish_line(line.encode(), lambda _: preflight().model)["flags"])


def one_field(name, field):
    return request_for({"type": "object", "properties": {name: field}, "required": [name]})


def accepts(grammar, text):
    from xgrammar.testing import _is_grammar_accept_string

    return _is_grammar_accept_string(grammar, text)
