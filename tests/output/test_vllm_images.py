"""A tiny vision model with random weights, in real vLLM and in transformers."""

import asyncio

import pytest
import pytest_asyncio
from PIL import Image

from batchmill.errors import Refusal
from batchmill.model_config import ModelConfig
from batchmill.request import parse_request
from batchmill_workers.plan import plan_for
from batchmill_workers.responder import Responder, load_model
from batchmill_workers.tokenizer import Tokenizer
from tests.output import scripted_model
from tests.output.kit import OWN, SMALL, as_openai, ask, picture, shown

pytestmark = [pytest.mark.slow, pytest.mark.asyncio(loop_scope="module")]

IMAGE_ID, IMAGE_TOKENS, CONTEXT = 3, 64, 320
RED, BLUE, GREEN = (Image.new("RGB", (90, 70), name) for name in ("red", "blue", "green"))


class Seer:
    def __init__(self, folder):
        import torch
        import transformers as hf

        scripted_model.build(OWN / "seer", folder)
        tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
        pixels = hf.CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64)
        self.processor = hf.LlavaProcessor(
            pixels, tokenizer, 8, "default", tokenizer.chat_template, num_additional_image_tokens=1
        )
        shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
        shape |= {"initializer_range": 0.3}  # wide, so that no two tokens are nearly tied
        config = hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(
                image_size=64, patch_size=8, num_hidden_layers=2, **shape
            ),
            text_config=hf.LlamaConfig(
                vocab_size=len(tokenizer), num_hidden_layers=1, eos_token_id=1, **shape
            ),
            image_token_index=IMAGE_ID,
        )
        torch.manual_seed(0)
        self.model = hf.LlavaForConditionalGeneration(config).eval()
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)
        self.config = ModelConfig(
            str(folder), SMALL | {"dtype": "float32", "max_model_len": CONTEXT}
        )

    def reference(self, text, *images):
        """The prompt's ids and the greedy output, by transformers alone."""
        messages = shown(*({"type": "image"} for _ in images), text)
        prompt = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self.processor(text=prompt, images=[*images], return_tensors="pt")
        (ids,) = self.model.generate(**inputs, do_sample=False, max_new_tokens=6).tolist()
        length = inputs["input_ids"].shape[1]
        return ids[:length], ids[length:]

    async def ask(self, text, *images, **fields):
        messages = shown(*map(picture, images), text)
        return await ask(self.responder, messages=messages, temperature=0, max_tokens=6, **fields)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def seer(tmp_path_factory):
    seer = Seer(tmp_path_factory.mktemp("seer") / "model")
    seer.responder = await Responder.start("m", seer.config)
    yield seer
    await seer.responder.close()


async def test_each_image_gives_what_transformers_gives(seer):
    cases = [(RED,), (BLUE,), (RED, BLUE), (BLUE, RED)]
    results = await asyncio.gather(*(seer.ask("What?", *images, n=2) for images in cases))
    for images, result in zip(cases, results, strict=True):
        prompt, output = seer.reference("What?", *images)
        assert result["prompt_token_ids"] == prompt
        assert [choice["token_ids"] for choice in result["choices"]] == [output] * 2
        assert as_openai(result["body"]).usage.prompt_tokens == len(prompt)
    assert len({tuple(result["token_ids"]) for result in results}) == len(cases)


async def test_the_cache_serves_the_same_image_and_no_other(seer):
    results = [
        await seer.ask("Why? " * 20, image)
        for image in (RED.rotate(9), RED.rotate(9), BLUE.rotate(9))
    ]
    cached = [result["usage"]["prompt_tokens_details"]["cached_tokens"] for result in results]
    assert cached[0] == cached[2] == 0 < cached[1]


async def test_text_cannot_add_a_placeholder(seer):
    for images in ([], [RED]):
        result = await seer.ask("<image>", *images)
        assert result["prompt_token_ids"].count(IMAGE_ID) == IMAGE_TOKENS * len(images)
    raw = await ask(seer.responder, prompt="<image>", max_tokens=1)
    assert raw["prompt_token_ids"] == [IMAGE_ID]


async def test_a_prompt_that_its_images_make_too_long_costs_only_its_row(seer):
    with pytest.raises(Refusal, match="tokens with its images") as caught:
        await seer.ask("What?", *[GREEN] * 5)
    assert (caught.value.status, caught.value.code) == (400, "context_length_exceeded")
    # vLLM has processed this image, but its engine has never had it.
    assert (await seer.ask("What?", GREEN))["token_ids"] == seer.reference("What?", GREEN)[1]


async def test_an_images_tokens_are_counted_without_weights(seer):
    from batchmill_workers.vllm_engine.limits import info_without_weights

    model, info = load_model(seer.config), info_without_weights(seer.config)
    request = parse_request({"messages": shown(*map(picture, (RED, BLUE, RED)), "What?")})
    plan = plan_for(model, Tokenizer(model, info.tokenizer), info, request, None)
    assert plan.prompt == seer.reference("What?", RED, BLUE, RED)[0]
    offsets, digests = zip(*plan.images, strict=True)
    assert offsets == tuple(plan.prompt.index(IMAGE_ID) + n * IMAGE_TOKENS for n in range(3))
    assert digests[0] == digests[2] != digests[1]
