import base64

import numpy as np
import pytest


def unpacked(matrix):
    assert matrix["dtype"] == "float32"
    return np.frombuffer(base64.b64decode(matrix["data"]), "<f4").reshape(matrix["shape"])


@pytest.mark.parametrize(
    "fields", [{"temperature": 1, "seed": 1}, {"beam_width": 3}, {"stop": "a"}]
)
async def test_each_position_has_the_models_own_logits(toy, fields):
    wanted = {"return_context_logits": True, "return_generation_logits": True}
    result = await toy.ask(n=2, max_tokens=5, **wanted, **fields)
    prompt = result["prompt_token_ids"]

    def after(ids, ends):
        return np.float32([toy.logprobs_after(*ids[:end][-2:]) for end in ends])

    assert (unpacked(result["context_logits"]) == after(prompt, range(1, len(prompt) + 1))).all()
    for choice in result["choices"]:
        whole = prompt + choice["token_ids"]
        expected = after(whole, range(len(prompt), len(whole)))
        assert (unpacked(choice["generation_logits"]) == expected).all()


async def test_a_prompt_can_be_read_with_nothing_written(toy):
    wanted = {"return_context_logits": True, "return_generation_logits": True}
    result = await toy.ask(prompt=[5, 6, 7], max_tokens=0, **wanted)
    assert [result[name]["shape"][0] for name in ("context_logits", "generation_logits")] == [3, 0]
