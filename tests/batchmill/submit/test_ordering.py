import random

from batchmill.submit.ordering import groups, prefix_key, shared_blocks
from tests.support.queue import passage, row, tool


def test_the_spelling_of_a_request_does_not_hide_a_prefix():
    text = passage("é")
    plain = prefix_key(row(text, tools=[tool("t")], temperature=0))
    turned = {"function": dict(reversed(tool("t")["function"].items())), "type": "function"}
    parts = [{"text": text, "type": "text"}]
    assert (
        prefix_key({"tools": [turned], "messages": [{"content": parts, "role": "user"}]}) == plain
    )
    assert (
        shared_blocks(
            prefix_key(row(passage("a", 3) + passage("b"))), prefix_key(row(passage("a", 9)))
        )
        == 3
    )


def test_random_keys_are_split_into_groups_that_are_whole_and_within_the_limit():
    draw = random.Random(1)
    for most in (1, 2, 5, 64):
        blocks = ([b"aaaa", b"bbbb", b"cccc"], [4, 2, 1])
        keys = sorted(b"".join(draw.choices(*blocks, k=draw.randint(0, 6))) for _ in range(300))
        found = [runs for _, runs in groups(((k, n, 1, 0) for n, k in enumerate(keys)), most)]
        assert [run[1] for runs in found for run in runs] == list(range(300))
        for runs in found:
            first, last = runs[0][1], runs[-1][1]
            assert len(runs) <= most
            within = shared_blocks(keys[first], keys[last])
            beside = [keys[n] for n in (first - 1, last + 1) if 0 <= n < 300]
            assert first == last or all(shared_blocks(keys[first], k) < within for k in beside)
