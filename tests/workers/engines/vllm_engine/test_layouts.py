"""Tiny models with a state or a sliding window, and random weights, in real vLLM."""

import asyncio
import random

import pytest
import pytest_asyncio
from msgspec.structs import replace

from batchmill.config.model import ModelConfig
from batchmill_workers.engines import Sampling, next_token
from batchmill_workers.prompt import RowDraft
from batchmill_workers.respond import drafting
from batchmill_workers.respond.responder import Responder
from tests.support import scripted_model
from tests.support.models import OWN, SMALL, ask

pytestmark = [pytest.mark.engine, pytest.mark.asyncio(loop_scope="module")]

SHAPE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 1024}
SHAPE |= {"initializer_range": 0.3, "tie_word_embeddings": False}  # so that no tokens tie
LAYOUTS = {
    "hybrid": (
        "GraniteMoeHybrid",
        {"layer_types": ["mamba", "attention"], "mamba_n_heads": 2, "mamba_d_head": 64}
        | {"mamba_d_state": 256, "num_local_experts": 0, "shared_intermediate_size": 64},
    ),
    "sliding window": (
        "Gemma3Text",
        {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 48},
    ),
}
DOCUMENT, QUESTION, ANSWER = 390, 100, 6  # a block of the hybrid has 288 tokens
ENGINE = SMALL | {"dtype": "float32"}
AS_IN_VLLM = {"prefix_cache_retention_interval": 0, "prefix_match_unit": None, "watermark": 0}


def build(folder, layout):
    import torch
    import transformers as hf

    scripted_model.build(OWN / "plain", folder)
    family, settings = LAYOUTS[layout]
    size = len(hf.PreTrainedTokenizerFast.from_pretrained(folder))
    config = getattr(hf, f"{family}Config")(vocab_size=size, **SHAPE, **settings)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def greedy(model, prompt):
    import torch

    tokens = [*prompt]
    for _ in range(ANSWER):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=LAYOUTS)
async def loaded(request, tmp_path_factory):
    model = build(folder := tmp_path_factory.mktemp("layout") / "m", request.param)
    responder = await Responder.start("m", ModelConfig(str(folder), ENGINE))
    yield model, responder
    await responder.close()


async def cached_for_questions(model, responder):
    """Four questions on each of three documents. The answers must be those of Transformers."""
    draw = random.Random(0)
    documents = [draw.choices(range(1000, 1200), k=DOCUMENT) for _ in range(3)]
    prompts = [d + draw.choices(range(1000, 1200), k=QUESTION) for d in documents for _ in range(4)]
    fields = {"temperature": 0, "max_tokens": ANSWER, "ignore_eos": True}
    bodies = await asyncio.gather(*(ask(responder, prompt=prompt, **fields) for prompt in prompts))
    answers = [body["raw"].token_ids for body in bodies]
    assert answers == [greedy(model, prompt) for prompt in prompts]
    return [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies]


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_vllms_own_settings_give_the_same_answers_and_share_less(layout, tmp_path):
    model = build(folder := tmp_path / "m", layout)
    responder = await Responder.start("m", ModelConfig(str(folder), ENGINE | AS_IN_VLLM))
    try:
        assert sum(await cached_for_questions(model, responder)) < 9 * 384
    finally:
        await responder.close()


async def test_rows_share_a_document_and_answer_as_transformers_does(loaded):
    assert await cached_for_questions(*loaded) == [0, 384, 384, 384] * 3


async def test_passes_over_a_prediction_change_no_token(loaded, monkeypatch):
    engine, prompt, windows = loaded[1].engine, [*range(1000, 1020)], []
    monkeypatch.setattr(engine, "info", replace(engine.info, step_tokens=100))  # as on a GPU
    (plain,) = [each async for each in engine.generate(prompt, Sampling(240, [], temperature=0))]

    def counted(engine, prompt, sampling):
        windows.append(sampling.scored_tail)
        return next_token(engine, prompt, sampling)

    monkeypatch.setattr(drafting, "next_token", counted)
    ids = [*plain.token_ids]
    ids[120] ^= 1
    sampling = Sampling(240, [], temperature=0, cache_salt="own")
    outputs = drafting.Drafting(engine, prompt, sampling, RowDraft(ids, is_hint=True)).generate()
    found = [output async for output in outputs]
    assert [token for output in found for token in output.token_ids] == plain.token_ids
    assert sum(output.drafted for output in found) == 239
    assert sum(windows) > 120
