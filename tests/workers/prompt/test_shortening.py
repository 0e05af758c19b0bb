"""A prompt that is too long loses some of its document, and never its instruction or markup."""

import json

import pytest

from batchmill import InvalidInput
from batchmill.protocol import Refusal
from batchmill_workers.prompt.shortening import most_that_fits
from tests.support.files import reader, said

DOCUMENT = "First words. " + "The mill is by the weir. " * 2000 + "Last words."


@pytest.fixture
async def engine(parrot):
    return await parrot()


def request_of(prompt, text=DOCUMENT, **options):
    (item,) = reader(prompt, shorten="text", **options).items([{"Text": text, "n": 7}])
    return json.loads(item.value)


async def seen(engine, **request):
    result = await engine.ask(**request)
    ids = result["prompt_token_ids"]
    return engine.tokenizer.decode(ids, skip_special_tokens=False), len(ids), result["flags"]


@pytest.mark.parametrize(
    "prompt",
    [
        "Summarise: {{ text }}\nIn {{ n }} words.",
        "Summarise: {{ row.text | trim }} Again: {{ text }}\nIn {{ n }} words.",
        "{{ 'Summarise: ' ~ text ~ '\nIn 7 words.' }}",
    ],
)
@pytest.mark.parametrize(("limit", "room"), [({}, 3072), ({"max_tokens": 96}, 4000)])
async def test_the_column_loses_its_end_until_the_row_fits(engine, prompt, limit, room):
    text, size, flags = await seen(engine, **request_of(prompt, system="Be brief."), **limit)
    short, _, unflagged = await seen(engine, **request_of(prompt, "First", system="Be brief."))
    assert (flags, unflagged) == (["input_shortened"], [])
    assert room * 0.99 <= size <= room
    start, *_, end = short.split("First")
    assert text.startswith(f"{start}First words.")
    assert text.endswith(end)
    assert "Last words." not in text


async def test_a_column_in_the_system_message_is_shortened_too(engine):
    text, _, flags = await seen(engine, **request_of("Question {{ n }}", system="Read: {{ text }}"))
    assert ("Question 7" in text, "Last words" in text, flags) == (True, False, ["input_shortened"])


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("{{ text }}" + "x" * 5000, "even without the column"),
        ("{{ text[:9000] }}", "print it whole"),
    ],
)
async def test_a_row_that_shortening_cannot_mend_is_refused(engine, prompt, cause):
    with pytest.raises(Refusal, match=cause) as refused:
        await engine.ask(**request_of(prompt))
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize("spans", [[[1, 0, 1]], [[0, 0, 99]], [[0, 2, 4], [0, 1, 2]], "text"])
async def test_spans_must_be_in_the_messages(engine, spans):
    with pytest.raises(Refusal, match="`shorten`"):
        await engine.ask(shorten=spans)


def test_the_column_must_be_one_that_a_template_uses():
    with pytest.raises(InvalidInput, match="`shorten` names `body`, which no template uses"):
        reader("{{ text }}", shorten="body")
    with pytest.raises(InvalidInput, match="`shorten` needs `prompt`"):
        reader(shorten="text")


@pytest.mark.parametrize(("kept", "room"), [(-1, 4000), (1500, 1500)])
async def test_truncating_a_chat_keeps_its_system_message_and_both_ends(engine, kept, room):
    rules = "Be brief. " * 60
    messages = [said("system", rules), said("user", f"Summarise: {DOCUMENT} In French.")]
    cut = {"truncate_prompt_tokens": kept, "max_tokens": 96}
    text, size, flags = await seen(engine, messages=messages, **cut)
    short, _, unflagged = await seen(engine, messages=[messages[0], said("user", "|")], **cut)
    start, _, end = short.rpartition(rules)
    assert text.startswith(start + rules)
    assert "Summarise: First words." in text
    assert text.endswith(f"Last words. In French.{end[end.index('|<|', 1) + 1 :]}")
    assert (flags, unflagged, room * 0.99 <= size <= room) == (["input_shortened"], [], True)


async def test_a_long_conversation_loses_its_oldest_turns_whole(engine):
    turns = [said(role, f"{role} {n}.") for n in range(400) for role in ("user", "assistant")]
    messages = [said("system", "Be brief."), *turns[:-1]]
    text, size, flags = await seen(engine, messages=messages, truncate_prompt_tokens=500)
    kept = text.count("user 3")
    assert text == (await seen(engine, messages=[messages[0], *messages[1 - 2 * kept :]]))[0]
    assert (450 < size <= 500, flags) == (True, ["input_shortened"])


async def test_a_text_completion_that_is_cut_is_flagged(engine):
    for kept, flags in ((2, ["input_shortened"]), (99, [])):
        assert (await engine.ask(prompt="abcdef", truncate_prompt_tokens=kept))["flags"] == flags


@pytest.mark.parametrize(
    "tokens",
    [
        lambda n: 9 + n // 5,
        lambda n: 3 * n,
        lambda n: int(n**0.5),
        lambda n: n if n < 900 else None,
    ],
)
@pytest.mark.parametrize("room", [50, 1000, 100_000])
def test_the_search_fills_the_room_in_few_tries(tokens, room):
    tried = []
    kept = most_that_fits(lambda n: tried.append(n) or tokens(n), 10**6, room)
    best = max(n for n in range(1, 10**6 + 1, 1 + room // 1000) if (tokens(n) or room + 1) <= room)
    assert tokens(best) * 0.99 - 1 <= tokens(kept) <= room
    assert len(tried) <= 45


@pytest.mark.parametrize(
    "fields",
    [
        {"truncate_prompt_tokens": 4096},
        {"truncate_prompt_tokens": 9999},
        {"shorten": [[0, 0, 900]]},
    ],
)
async def test_a_generous_limit_cuts_nothing_from_a_row_that_fits(engine, fields):
    request = {"messages": [said("user", DOCUMENT[:900])], "max_tokens": 4090}
    assert await seen(engine, **request, **fields) == await seen(engine, **request)
