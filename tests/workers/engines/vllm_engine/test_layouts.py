"""Tiny models with a state or a sliding window, and random weights, in real vLLM."""

import asyncio
import random

import pytest

from batchmill.config.model import ModelConfig
from batchmill_workers.respond.responder import Responder
from tests.support import scripted_model
from tests.support.models import OWN, SMALL, ask

pytestmark = pytest.mark.engine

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
DOCUMENT, QUESTION, ANSWER = 200, 100, 6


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


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_rows_share_a_document_and_answer_as_transformers_does(tmp_path, layout):
    model, draw = build(tmp_path / "m", layout), random.Random(0)
    documents = [draw.choices(range(1000, 1200), k=DOCUMENT) for _ in range(3)]
    prompts = [d + draw.choices(range(1000, 1200), k=QUESTION) for d in documents for _ in range(4)]
    fields = {"temperature": 0, "max_tokens": ANSWER, "ignore_eos": True}
    config = ModelConfig(str(tmp_path / "m"), SMALL | {"dtype": "float32"})
    responder = await Responder.start("m", config)
    try:
        asked = (ask(responder, prompt=prompt, **fields) for prompt in prompts)
        bodies = await asyncio.gather(*asked)
    finally:
        await responder.close()
    answers = [body["raw"].token_ids for body in bodies]
    assert answers == [greedy(model, prompt) for prompt in prompts]
    cached = [body["usage"]["prompt_tokens_details"]["cached_tokens"] for body in bodies]
    assert cached == [0, 192, 192, 192] * 3
