"""Two rounds of tool calling, each as one batch: python tool_rounds.py MODEL

It uses the service at BATCHMILL_URL or BATCHMILL_REDIS_URL if one is set, and else runs the model
here. The model needs a tool format, which `batchmill inspect MODEL` shows.
"""

import json
import os
import sys

import batchmill

QUESTIONS = {
    "north": "When is high tide at North harbour?",
    "south": "When is high tide at South harbour?",
    "greeting": "Good morning!",
}
HIGH_TIDE = {"North": "06:12", "South": "07:40"}
TOOL = {
    "type": "function",
    "function": {
        "name": "high_tide",
        "description": "The time of the next high tide at a harbour.",
        "parameters": {
            "type": "object",
            "properties": {"harbour": {"type": "string", "enum": list(HIGH_TIDE)}},
            "required": ["harbour"],
        },
    },
}


def answer_call(call):
    harbour = json.loads(call["function"]["arguments"]).get("harbour")
    found = HIGH_TIDE.get(str(harbour), "there is no such harbour")
    return {"role": "tool", "tool_call_id": call["id"], "content": found}


def converse(client, model):
    waiting = {id: [{"role": "user", "content": text}] for id, text in QUESTIONS.items()}
    for tool_choice in ("auto", "none"):  # the second round must answer
        rows = [{"custom_id": id, "messages": history} for id, history in waiting.items()]
        settings = {"tools": [TOOL], "tool_choice": tool_choice, "max_tokens": 1024}
        batch = client.submit(rows, model=model, overrides=settings)
        for result in batch.results():
            if result.tool_calls:
                waiting[result.custom_id] += [result.message, *map(answer_call, result.tool_calls)]
            else:
                del waiting[result.custom_id]
                print(
                    f"{result.custom_id}:", result.error.message if result.error else result.content
                )
        batch.delete()
        if not waiting:
            break


if __name__ == "__main__":
    (model,) = sys.argv[1:]
    has_service = os.environ.get("BATCHMILL_URL") or os.environ.get("BATCHMILL_REDIS_URL")
    with batchmill.Client() if has_service else batchmill.local(model) as client:
        converse(client, model)
