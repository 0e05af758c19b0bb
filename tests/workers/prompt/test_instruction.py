"""The model is told the form of its answer, and labels are the likeliest."""

import json

import pytest

from batchmill.config import ProfileConfig
from batchmill.inputs import with_schema
from batchmill.protocol import Refusal, parse_request, parse_row
from batchmill_workers.prompt import render
from tests.support.files import said
from tests.support.models import HELLO, TIDES, model_named

WHY = "True if the customer is unhappy <|eos|>, or écrit in anger."
LABEL = {"type": "boolean", "description": WHY}
CLOSED = {"type": "object", "properties": {"follow_up": LABEL}}
CHOICES = with_schema({}, None, ["positive", "negative"])
SCHEMA = with_schema({}, CLOSED)
NOT_THINKING = {"chat_template_kwargs": {"thinking": False}}


def with_fields(**fields):
    return with_schema({}, {"type": "object", "properties": fields})


@pytest.mark.parametrize(
    ("fields", "shown"),
    [
        (CHOICES, "- positive\n- negative"),
        (SCHEMA, WHY),
        ({"response_format": {"type": "json_object"}}, "JSON"),
        ({"structured_outputs": {"json": json.dumps(CLOSED)}, "show_schema": True}, WHY),
        ({"structured_outputs": {"regex": "a+b"}, "show_schema": True}, "a+b"),
    ],
)
async def test_it_comes_before_anything_that_rows_differ_in(parrot, fields, shown):
    engine = await parrot()
    chats = [[said("user", "one")], [said("system", "two"), said("user", "three")]]
    prompts = [await engine.prompt(messages, **fields) for messages in chats]
    (start,) = {text[: text.index(shown)] for text, _ in prompts}
    assert "two" not in start
    assert "two" in prompts[1][0]
    assert prompts[1][1] == (await engine.prompt(chats[1]))[1]  # its text spells no token


@pytest.mark.parametrize(
    "fields",
    [
        with_schema({}, CLOSED, show_schema=False),
        with_schema({"show_schema": False}, None, ["a", "b"]),
        {"structured_outputs": {"json": CLOSED}},
        {"guided_choice": ["a", "b"]},
    ],
)
async def test_vllms_own_field_is_not_shown_and_any_can_be_hidden(parrot, fields):
    engine = await parrot()
    assert await engine.prompt(HELLO, **fields) == await engine.prompt(HELLO)


@pytest.mark.parametrize("overrides", [CHOICES, SCHEMA])
@pytest.mark.parametrize("body", [{"prompt": "ab"}, {"prompt_token_ids": [70, 71]}])
async def test_a_prompt_with_no_template_stays_as_it_is(parrot, overrides, body):
    engine = await parrot(defaults={"show_schema": True})
    stored = json.loads(parse_row(body, overrides).body)
    plain = await engine.ask(**body)
    assert (await engine.ask(**stored))["prompt_token_ids"] == plain["prompt_token_ids"]
    with pytest.raises(Refusal, match="show_schema"):
        await engine.ask(**stored, show_schema=True)


@pytest.mark.parametrize("for_system", ["", "{{ raise_exception('no system role') }}"])
async def test_with_no_place_for_a_system_message_the_user_says_it(parrot, for_system):
    template = (
        f"{{% for m in messages %}}{{% if m.role == 'system' %}}{for_system}{{% else %}}"
        "[{{ m.role }}]{{ m.content }}<|eos|>{% endif %}{% endfor %}[assistant]"
    )
    engine = await parrot(profile=ProfileConfig(chat_template=template))
    text, _ = await engine.prompt(HELLO, **CHOICES)
    assert text.startswith("[user]Answer with")
    assert "- negative\n\nHello" in text


@pytest.mark.parametrize("name", ["gemma-3-4b", "gpt-oss-20b", "mistral-7b-v0.3", "phi-4-mini"])
def test_real_templates_show_it_once(name):
    text, _ = render(model_named(name), parse_request({"messages": HELLO} | CHOICES))
    assert text.count("- positive\n- negative") == 1


async def test_a_turn_that_may_be_a_call_is_told_so(parrot):
    engine = await parrot()
    assert "Unless you call" in (await engine.prompt(HELLO, tools=[TIDES], **SCHEMA))[0]
    forced, _ = await engine.prompt(HELLO, tools=[TIDES], tool_choice="required", **SCHEMA)
    assert WHY not in forced


async def test_choices_that_fill_the_context_are_named_as_the_cause(parrot):
    with pytest.raises(Refusal, match="unless `show_schema` is false"):
        await (await parrot()).ask(**with_schema({}, None, [f"w{n}" for n in range(2000)]))


@pytest.mark.parametrize(
    ("fields", "config", "temperature"),
    [
        (CHOICES, {}, 0),
        (SCHEMA, {}, 0),
        ({"guided_choice": ["a", "b"], "seed": 1}, {}, 0),
        (with_fields(kind={"const": "x"}, about=CLOSED, n={"enum": [1, None]}), {}, 0),
        (with_fields(follow_up=LABEL, why={"type": "string"}), {}, 0.25),
        (with_schema({}, CLOSED | {"additionalProperties": True}), {}, 0.25),
        (with_schema({}, {"anyOf": [CLOSED, {"type": "string"}]}), {}, 0.25),
        (CHOICES | {"temperature": 1}, {}, 1),
        (CHOICES, {"defaults": {"temperature": 0.5}}, 0.5),
        (CHOICES | {"n": 2}, {}, 0.25),
        (CHOICES | {"chat_template_kwargs": {}}, {}, 0.25),
        (CHOICES | {"chat_template_kwargs": {}, "thinking_token_budget": 0}, {}, 0),
    ],
)
async def test_closed_sets_are_not_sampled_unless_asked(parrot, fields, config, temperature):
    engine = await parrot(**config)
    await engine.ask(**NOT_THINKING | fields)
    assert engine.samplings[0].temperature == temperature


async def test_a_models_own_penalty_does_not_shift_a_label(parrot):
    engine = await parrot("plain")
    engine.info.defaults["repetition_penalty"] = 1.2
    for fields in (CHOICES, CHOICES | {"repetition_penalty": 1.1}, {}):
        await engine.ask(**fields)
    assert [each.repetition_penalty for each in engine.samplings] == [1, 1.1, 1.2]
