"""The rows go through a real responder, whose engine says what each test tells it to."""

import pytest

from batchmill.protocol import Refusal, RowError, StoredResult, result_of
from batchmill_router.doctor.trial_rows import judge_rows, judge_speed, speed_rows, trial_rows
from tests.support.models import row_of

END = "<|done|>"
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
SOUND = {
    "eos": f"Paris{END}",
    "stop": " 7, 8, 9, 10",
    "schema": f'{{"colour": "red", "edible": true}}{END}',
    "call": CALL + END,
    "forced call": CALL + END,
}


async def result(engine, body):
    body = dict(body)
    known = ("id", 0, 1, body.pop("custom_id", "row"), b"null", 1)
    try:
        return result_of(StoredResult(*known, await engine.responder.respond(row_of(body))))
    except Refusal as refusal:
        return result_of(StoredResult(*known, error=RowError(refusal.code, str(refusal))))


async def findings(engine, scripts, is_chat=True):
    results = {}
    for row in trial_rows(is_chat):
        engine.script = (SOUND | scripts)[row["custom_id"]]
        results[row["custom_id"]] = await result(engine, row)
    return {finding.check: finding for finding in judge_rows(results)}


async def test_a_sound_model_passes_each_check(parrot):
    found = await findings(await parrot(), {})
    assert {check: finding.status for check, finding in found.items()} == dict.fromkeys(
        ("eos", "stop", "schema", "tools"), "ok"
    )
    assert found["tools"].message == 'the model called get_weather({"city": "Paris"})'


@pytest.mark.parametrize(
    ("row", "script", "check", "status", "said"),
    [
        ("eos", "Paris. " * 400, "eos", "warning", "had not ended"),
        ("eos", "<think>" + "Hm. " * 600, "eos", "warning", "of reasoning"),
        ("eos", END, "eos", "warning", "flagged empty"),
        ("stop", "!" * 40, "stop", "warning", "did not count"),
        ("schema", '{"colour": "puce"}' + END, "schema", "failed", "does not fit"),
        ("call", "It is sunny." + END, "tools", "warning", "It is sunny."),
        ("forced call", "No." + END, "tools", "failed", "was not read"),
    ],
    ids=lambda value: value[:12],
)
async def test_each_fault_shows_in_its_own_check(parrot, row, script, check, status, said):
    found = await findings(await parrot(), {row: script})
    assert [name for name, finding in found.items() if finding.status != "ok"] == [check]
    assert found[check].status == status
    assert said in found[check].message
    assert found[check].remedy


async def test_a_model_with_no_tool_format_has_not_failed(parrot):
    tools = (await findings(await parrot("plain"), {}))["tools"]
    assert tools.status == "skipped"
    assert "`profile." in tools.remedy


async def test_a_model_with_no_chat_template_gets_only_prompts(parrot):
    assert all("prompt" in row for row in trial_rows(is_chat=False))
    found = await findings(await parrot(), {"schema": SOUND["schema"]}, is_chat=False)
    assert [finding.status for finding in found.values()] == ["skipped", "ok", "ok", "skipped"]


async def test_speed_counts_output_tokens_and_no_row_may_fail(parrot):
    engine = await parrot()
    engine.script = "x" * 100
    results = [await result(engine, row) for row in speed_rows(3)]
    assert judge_speed(results, 2, 1).figures["tokens_per_second"] == 3 * 64 / 2
    assert judge_speed([*results, await result(engine, {})], 2, 1).status == "failed"
