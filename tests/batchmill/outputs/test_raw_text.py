import pytest

from batchmill.outputs.raw_text import RawPart, parts_of
from batchmill.protocol import Choice

CALL = {"function": {"name": "tides", "arguments": "{}"}}
MARKS = {"content": "{}", "reasoning": "({})", "removed": "~{}~", "tool_calls": "[{}]"}


@pytest.mark.parametrize(
    ("marked", "content", "reasoning", "calls"),
    [
        ("Hello~<|im_end|>~", "Hello", None, []),
        ("~<think>\n~(yes)~\n</think>~yes~ STOP~", "yes", "yes", []),
        ("~<think>~(a)~</think>~think", "think", "a", []),
        ("a~\x00~b~<|pad|>~d", "abd", None, []),
        ('Wait.[<tool_call>{"name": "tides"}</tool_call>]', "Wait.", None, [CALL]),
        ("~<|im_end|>~", None, None, []),
    ],
)
def test_each_part_of_the_raw_text_is_named(marked, content, reasoning, calls):
    raw = "".join(character for character in marked if character not in "~()[]")
    choice = Choice(0, {"content": content, "reasoning": reasoning, "tool_calls": calls}, "stop")
    assert "".join(MARKS[part.kind].format(part.text) for part in parts_of(raw, choice)) == marked


def test_a_text_with_too_many_gaps_is_left_unmarked():
    choice = Choice(0, {"content": "<aa>" * 9000}, "stop")
    assert parts_of(raw := "<a\0a>" * 9000, choice) == [RawPart("unknown", raw)]
