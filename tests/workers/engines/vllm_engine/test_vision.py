"""A tiny vision model with random weights, in real vLLM."""

import asyncio
import json

import pytest
import pytest_asyncio
from PIL import Image

from batchmill.config.model import ModelConfig
from batchmill.protocol.errors import Refusal
from batchmill.protocol.requests.request import parse_request
from batchmill_workers.model.loading import load_model
from batchmill_workers.model.tokenizer import Tokenizer
from batchmill_workers.prompt.plan import plan_for
from batchmill_workers.respond.responder import Responder
from tests.support import scripted_model
from tests.support.files import taken
from tests.support.models import OWN, SMALL, as_openai, ask, picture, shown

pytestmark = [pytest.mark.engine, pytest.mark.asyncio(loop_scope="module")]

IMAGE_ID, IMAGE_TOKENS, CONTEXT = 3, 64, 320

RED, BLUE, GREEN = (Image.new("RGB", (90, 70), name) for name in ("red", "blue", "green"))


def build(folder):
    """An Idefics3, since vLLM needs torchvision for most other vision models."""
    import torch
    import transformers as hf

    scripted_model.build(OWN / "seer", folder)
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder)
    edge = {"longest_edge": 64}
    pixels = hf.Idefics3ImageProcessorPil(size=edge, max_image_size=edge)
    hf.Idefics3Processor(
        pixels, tokenizer, image_seq_len=IMAGE_TOKENS, chat_template=tokenizer.chat_template
    ).save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    shape |= {"num_hidden_layers": 1, "initializer_range": 0.3}  # wide, so that no tokens tie
    config = hf.Idefics3Config(
        vision_config=shape | {"image_size": 64, "patch_size": 4},
        text_config=hf.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=1, **shape),
        image_token_id=IMAGE_ID,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(folder)


class Seer:
    def __init__(self, config, responder):
        self.config, self.responder = config, responder

    async def reference(self, text, *images):
        """The prompt's ids and the greedy output, by vLLM's own way from messages to tokens."""
        from vllm import SamplingParams
        from vllm.renderers import ChatParams

        llm = self.responder.engine._llm
        _, (prompt,) = await llm.renderer.render_chat_async(
            [shown(*map(picture, images), text)],
            ChatParams(chat_template_kwargs={"add_generation_prompt": True}),
        )
        greedy = SamplingParams(temperature=0, max_tokens=6)
        *_, last = [output async for output in llm.generate(prompt, greedy, "reference")]
        return last.prompt_token_ids, list(last.outputs[0].token_ids)

    async def ask(self, text, *images, **fields):
        messages = shown(*map(picture, images), text)
        return await ask(self.responder, messages=messages, temperature=0, max_tokens=6, **fields)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def seer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer") / "model"
    build(folder)
    config = ModelConfig(str(folder), SMALL | {"dtype": "float32", "max_model_len": CONTEXT})
    responder = await Responder.start("m", config)
    yield Seer(config, responder)
    await responder.close()


async def test_each_image_gives_what_vllms_own_chat_gives(seer):
    cases = [(RED,), (BLUE,), (RED, BLUE), (BLUE, RED)]
    results = await asyncio.gather(*(seer.ask("What?", *images, n=2) for images in cases))
    for images, result in zip(cases, results, strict=True):
        prompt, output = await seer.reference("What?", *images)
        assert result["prompt_token_ids"] == prompt
        assert [choice["token_ids"] for choice in result["choices"]] == [output] * 2
        assert as_openai(result["body"]).usage.prompt_tokens == len(prompt)
    assert len({tuple(result["token_ids"]) for result in results}) == len(cases)


async def test_a_folder_of_images_is_answered_about(seer, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    images = {"a.png": RED, "b.gif": BLUE}
    for name, image in images.items():
        image.save(folder / name)
    rows = taken(folder, "{{ image(path) }}What?", documents=True)
    for (row, _), image in zip(rows, images.values(), strict=True):
        result = await ask(seer.responder, **json.loads(row.body), temperature=0, max_tokens=6)
        expected = await seer.reference("What?", image)
        assert (result["prompt_token_ids"], result["token_ids"]) == expected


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
    result = await seer.ask("What?", GREEN)
    assert result["token_ids"] == (await seer.reference("What?", GREEN))[1]


async def test_an_images_tokens_are_counted_without_weights(seer):
    from batchmill_workers.engines.vllm_engine.limits import info_without_weights

    model, info = load_model(seer.config), info_without_weights(seer.config)
    request = parse_request({"messages": shown(*map(picture, (RED, BLUE, RED)), "What?")})
    plan = plan_for(model, Tokenizer(model, info.tokenizer), info, request, None)
    assert plan.prompt == (await seer.ask("What?", RED, BLUE, RED))["prompt_token_ids"]
    offsets, digests = zip(*plan.images, strict=True)
    assert [plan.prompt[:offset].count(IMAGE_ID) for offset in offsets] == [0, 64, 128]
    assert digests[0] == digests[2] != digests[1]
