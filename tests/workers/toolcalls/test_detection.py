import pytest

from batchmill.config.model import ProfileConfig
from batchmill_workers.model.model import Model
from tests.support.models import CALL, NORTH, OWN, TIDES, parsed, thinker_with

WRITES_CALL = r"'<tool_call>\n' + call.function | tojson + '\n</tool_call>'"

NO_CALLS = ("message.tool_calls", "[]")


def instructing(example):
    return "tools | tojson", f"tools | tojson + ' are JSON schemas. Write {example}'"


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param(
            [(WRITES_CALL, r"'<|eos|><|turn|>call\n' + call.function | tojson")],
            id="the turn ends before the call",
        ),
        pytest.param(
            [(WRITES_CALL, "call.function | tojson"), ("<think>", ""), (r"</think>\n", " so ")],
            id="reasoning hides the call",
        ),
        pytest.param(
            [(WRITES_CALL, "raise_exception('no') + '<tool_call>'")],
            id="the template fails on its own calls",
        ),
        pytest.param(
            [NO_CALLS, instructing("<tool_call><use=NAME><with=KEY>1</with></use></tool_call>")],
            id="the prompt's example is not JSON",
        ),
    ],
)
def test_a_format_whose_calls_would_not_come_back_is_refused(changes):
    assert "format is unknown" in thinker_with(*changes).why_no_tools()


def test_a_prompt_that_asks_for_json_between_delimiters_is_believed():
    model = thinker_with(NO_CALLS, instructing("<tool_call><json-object></tool_call>"))
    assert parsed(model, CALL, tools=[TIDES])["calls"] == [NORTH]


def test_channels_whose_arguments_are_not_json_are_refused():
    template = (OWN / "channels/chat_template.jinja").read_text()
    template = template.replace("call.arguments | tojson", "call.arguments | xmlattr")
    model = Model(OWN / "channels", ProfileConfig(chat_template=template))
    assert "format is unknown" in model.why_no_tools()
