import pytest

from batchmill.config import ProfileConfig
from batchmill.protocol import Refusal, parse_request
from batchmill_workers.model import Model
from batchmill_workers.prompt import render
from tests.support.models import HELLO, OWN, shared


def prompt(model, **fields):
    return render(model, parse_request({"messages": HELLO, **fields}))[0]


@pytest.mark.parametrize(
    ("name", "switch"),
    [
        ("qwen3-4b", "enable_thinking"),
        ("gemma-4-e2b", "enable_thinking"),
        ("deepseek-v3.1", "thinking"),
    ],
)
def test_an_effort_turns_reasoning_on_or_off_unless_the_row_does(name, switch):
    model = Model(shared("models", name))
    on, off = (prompt(model, chat_template_kwargs={switch: is_on}) for is_on in (True, False))
    assert prompt(model, reasoning_effort="low") == on != off
    assert prompt(model, reasoning_effort="none") == off
    assert prompt(model, reasoning_effort="high", chat_template_kwargs={switch: False}) == off


def test_a_variable_that_changes_no_prompt_is_no_switch():
    template = "{% if thinking %}{% endif %}{{ messages[0].content }}"
    with pytest.raises(Refusal, match="`reasoning_effort` is not supported"):
        prompt(Model(OWN / "plain", ProfileConfig(chat_template=template)), reasoning_effort="low")
