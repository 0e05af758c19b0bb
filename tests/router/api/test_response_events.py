import json

import openai
import pytest
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from batchmill.protocol import RESPONSES_URL, Delta, Row, body_text, parse_row, record_for
from batchmill.transport.answers import Piece, _SentSoFar
from batchmill_router.api.direct_rows import direct_rows_of
from tests.support.models import CALL, TIDES
from tests.support.queue import saying

EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", **TIDES["function"]}]
THOUGHT = [
    *("output_item.added", "content_part.added", "reasoning_text.delta"),
    *("reasoning_text.done", "content_part.done", "output_item.done"),
]
SAID = [kind.replace("reasoning", "output") for kind in THOUGHT]
CALLED = [
    *("output_item.added", "function_call_arguments.delta"),
    *("function_call_arguments.done", "output_item.done"),
]


async def streamed(engine, script, early=(), **fields):
    """The events, once the SDK's types and its reader have taken them, and the whole response."""
    text = json.dumps({"model": "m", "input": "Hello", "stream": True} | fields)
    rows, sent, engine.script = direct_rows_of(text, RESPONSES_URL, None), _SentSoFar(), script
    parsed = parse_row(rows.lines[0], {})
    row = Row(0, 1, "row", parsed.body, parsed.metadata)
    record = record_for(row, await engine.responder.respond(row), 1)
    pieces = [sent.note(Piece([*early], _SentSoFar().rest_of(record).opened)), sent.rest_of(record)]
    state, events = ResponseStreamState(input_tools=[], text_format=openai.omit), []
    for each in b"".join(map(rows.writer.events_for, pieces)).decode().split("\n\n")[:-1]:
        name, data = each.split("\ndata: ")
        events.append(event := json.loads(data))
        assert (name, event["sequence_number"]) == (f"event: {event['type']}", len(events) - 1)
        state.handle_event(EVENT.validate_python(event))
    return events, json.loads(body_text(record))


@pytest.mark.parametrize(
    ("script", "fields", "kinds"),
    [
        (
            f"<think>Hm</think>Look.{CALL}{CALL}",
            {"tools": TOOLS, "metadata": {"a": "b"}},
            [*THOUGHT, *SAID, *CALLED, *CALLED, "completed"],
        ),
        (f"<think>Hm</think>{CALL}", {"tools": TOOLS}, [*THOUGHT, *CALLED, "completed"]),
        ("Look at it.", {"max_output_tokens": 2, "top_logprobs": 1}, [*SAID, "incomplete"]),
        ("", {}, [*SAID[:2], *SAID[3:], "completed"]),
    ],
)
async def test_items_come_one_after_another_and_add_up_to_the_whole_response(
    parrot, script, fields, kinds
):
    events, whole = await streamed(await parrot(), script, **fields)
    assert [e["type"].removeprefix("response.") for e in events] == [
        "created",
        "in_progress",
        *kinds,
    ]
    assert events[-1]["response"] == whole
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == whole["output"]
    texts = [i.get("arguments") or i["content"][0]["text"] for i in whole["output"]]
    assert [e["delta"] for e in events if "delta" in e] == list(filter(None, texts))
    repeated = ("id", "model", "tools", "metadata", "max_output_tokens")
    assert [events[0]["response"][name] for name in repeated] == [whole[name] for name in repeated]


async def test_reasoning_that_goes_on_after_the_message_began_is_an_item_of_its_own(parrot):
    early = [Delta(0, reasoning="One"), Delta(0, content="Look.")]
    events, _ = await streamed(await parrot(), "<think>One, two</think>Look.", early)
    output = events[-1]["response"]["output"]
    assert [item["content"][0]["text"] for item in output] == ["One", "Look.", ", two"]
    assert len({item["id"] for item in output}) == 3


def test_the_sdk_streams_a_response(served):
    asked = {"model": "m", "input": "one\u2028two three"}
    with served.responses.stream(**asked) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert "".join(deltas) == final.output_text == asked["input"]
    assert final.usage == served.responses.create(**asked).usage
    with pytest.raises(openai.BadRequestError) as refused:
        served.responses.create(**asked, stream=True, previous_response_id=final.id)
    assert refused.value.param == "previous_response_id"


def test_a_lost_replica_ends_the_events_with_an_error(api, rig, tmp_path):
    replica = rig.add_replica()
    asked = saying(tmp_path / "a", "The")["messages"]
    events = api.responses.create(model="m", input=asked, stream=True)
    assert next(event.delta for event in events if event.type.endswith("delta")) == "The"
    rig.stop_replica(replica)
    with pytest.raises(openai.APIError, match="replica was lost"):
        next(events)
