"""Telling a model of its tools, where its template writes calls and leaves the tools out.

This is the system prompt that DeepSeek documents for V3.1, which the model was trained on. The
example in it is the template's own call.
"""

import json
from typing import Any

from batchmill_workers.model import Model
from batchmill_workers.profile import ARGUMENTS, FUNCTION

_MORE = "{additional_tool_calls}"


def description_of(model: Model, tools: list[dict[str, Any]]) -> str:
    lines = ["## Tools", "You have access to the following tools:"]
    for function in (tool["function"] for tool in tools):
        parameters = json.dumps(function.get("parameters") or {}, ensure_ascii=False)
        lines += ["", f"### {function['name']}", f"Description: {function.get('description', '')}"]
        lines += ["", f"Parameters: {parameters}"]
    lines += [
        "",
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:",
        _example(model),
        "",
        "Where:",
        "- `tool_call_name` must be an exact match to one of the available tools",
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's"
        " Parameters Schema",
        "- For multiple tool calls, chain them directly without separators or spaces",
    ]
    return "\n".join(lines)


def _example(model: Model) -> str:
    text = model.call_samples.one.replace(FUNCTION, "tool_call_name")
    text = text.replace(json.dumps(ARGUMENTS), "tool_call_arguments")
    close = model.profile.tool_call and model.profile.tool_call.close
    return f"{text.removesuffix(close)}{_MORE}{close}" if close and text.endswith(close) else text
