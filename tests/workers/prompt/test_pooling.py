from types import SimpleNamespace

import pytest
import tokenizers

from batchmill.protocol import RerankRequest
from batchmill_workers.engines import EngineInfo, Pooler
from batchmill_workers.profile import PoolingProfile
from batchmill_workers.prompt.pooling import PoolingPlanner


@pytest.mark.parametrize(
    ("length", "limit", "ids"),
    [(100, 4, [0, 1, 3, 1]), (100, 6, [0, 2, 1, 3, 3, 1]), (300, 6, [0, 2, 2, 1, 3, 1])],
)
def test_what_is_cut_off_a_long_pair_costs_nothing(length, limit, ids):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<": 0, ">": 1, "a": 2, "b": 3}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.BertProcessing((">", 1), ("<", 0))
    tokenizer = SimpleNamespace(backend_tokenizer=words, model_input_names=[])
    info = EngineInfo(1, 512, 4, "", tokenizer=tokenizer, pooler=Pooler("rerank", 1, False, None))
    planner, real = PoolingPlanner(PoolingProfile(), info), words.post_process
    joined = []

    def post_process(*pair):
        joined.append(real(*pair))
        return joined[-1]

    planner._tokenizer = SimpleNamespace(
        encode_batch_fast=words.encode_batch_fast, post_process=post_process
    )
    request = RerankRequest(["b " * 200], "a " * length, truncate_prompt_tokens=limit)
    assert planner.plan(request, None).inputs[0].ids == ids
    assert len(joined[0].overflowing) <= 4
