"""Telling the model what form its answer must take.

A grammar alone only rules tokens out, so the model would never learn what the fields mean.
"""

import json

from batchmill.protocol import ChatRequest, StructuredOutputs
from batchmill_workers.engines import tags
from batchmill_workers.model import Model
from batchmill_workers.prompt.outline import outline_of


def instruction_for(model: Model, request: ChatRequest) -> str | None:
    """The same for all rows that have one schema, so that they share it in the prefix cache."""
    if request.show_schema is not False and model.answers_for_call(request):
        (tool,) = request.callable_tools
        purpose = ": ".join(filter(None, (tool.name, tool.description)))
        return f"{purpose}\nAnswer {_form(StructuredOutputs(json=tags.schema_of(tool)))}"
    if not (request.shows_schema and (wanted := request.structure)) or request.must_call:
        return None
    opening = "Unless you call a tool, answer" if request.callable_tools else "Answer"
    named = request.response_format and request.response_format.json_schema
    purpose = f"{named.description}\n" if named and named.description else ""
    return f"{purpose}{opening} {_form(wanted)}"


def _form(wanted: StructuredOutputs) -> str:
    if wanted.choice:
        listed = "".join(f"\n- {choice}" for choice in wanted.choice)
        return f"with exactly one of these choices, and nothing else:{listed}"
    if wanted.json is not None:
        schema = json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json
        return f"with JSON in this form:\n{outline_of(schema)}"
    if wanted.json_object:
        return "with a JSON object."
    if wanted.regex:
        return f"with text that matches this regular expression, and nothing else:\n{wanted.regex}"
    return f"with text that follows this grammar:\n{wanted.grammar or wanted.structural_tag}"
