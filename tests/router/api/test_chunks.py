import json

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from batchmill.protocol import Delta, record_for
from batchmill.transport.answers import Piece, _SentSoFar
from batchmill_router.api.chunks import Chunks
from batchmill_workers.respond import LiveAnswer
from tests.support.models import CALL, HELLO, TIDES, row_of


async def test_the_sdk_puts_together_what_a_whole_answer_has_in_any_order_of_choices(parrot):
    engine, sent = await parrot(), _SentSoFar()
    pair = engine.responder._model.profile.reasoning
    engine.script = f"{pair.open}Hm{pair.close}Look.{CALL}{CALL}"
    live = LiveAnswer(lambda: None)
    row = row_of({"messages": HELLO, "tools": [TIDES], "n": 3, "logprobs": True})
    completion = await engine.responder.respond(row, True, live)
    last = live.read({2: live.unread()[2]})
    assert Delta(2, reasoning="Hm") in last.deltas
    pieces = [
        sent.note(Piece(last.deltas, last.opened)),
        sent.rest_of(record_for(row, completion, 1)),
    ]

    chunks, state = Chunks(is_chat=True, include_usage=False), ChatCompletionStreamState()
    for event in b"".join(map(chunks.events_for, pieces)).split(b"\n\n")[:-1]:
        state.handle_chunk(ChatCompletionChunk.model_validate_json(event.removeprefix(b"data: ")))
    wholes = json.loads(completion.body)["choices"]
    for streamed, whole in zip(state.get_final_completion().choices, wholes, strict=True):
        message, expected = streamed.message, whole["message"]
        assert (message.content, message.reasoning) == ("Look.", "Hm")
        calls = [(call.id, call.function.arguments) for call in message.tool_calls]
        assert calls == [(c["id"], c["function"]["arguments"]) for c in expected["tool_calls"]]
        assert (len(calls), streamed.finish_reason) == (2, "tool_calls")
        assert len(streamed.logprobs.content) == len(whole["logprobs"]["content"])


async def test_a_stream_for_functions_ends_with_its_function_call(parrot):
    engine = await parrot()
    engine.script = CALL
    row = row_of({"messages": HELLO, "functions": [TIDES["function"]]})
    piece = _SentSoFar().rest_of(record_for(row, await engine.responder.respond(row), 1))
    last = Chunks(is_chat=True, include_usage=False).events_for(piece).split(b"\n\n")[-2]
    (choice,) = ChatCompletionChunk.model_validate_json(last.removeprefix(b"data: ")).choices
    assert choice.delta.function_call.name == "tides"
