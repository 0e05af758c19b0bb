"""Images in a request: what is refused, what the model is shown, and where in the prompt."""

import base64
import struct
import threading
import zlib

import pytest
from PIL import Image

from batchmill.protocol.errors import Refusal
from batchmill_workers.engines.engine import ImageProcessor, MultimodalPrompt
from batchmill_workers.prompt import images
from tests.support.models import AT, RED, TIDES, encoded, picture, row_of, shown
from tests.workers.prompt.engine_info import change_info


def claiming(width, height):
    """A small PNG whose header gives another size."""
    data = encoded(RED)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def rescanned(times):
    """A progressive JPEG that repeats its last scan."""
    data = encoded(RED, "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * times + data[-2:]


@pytest.fixture
def sighted(parrot):
    """An engine that keeps the images that it is shown, and spends ten tokens on each."""

    async def start(model="seer"):
        engine = await parrot(model)

        def process(prompt, images):
            engine.images, engine.thread = images, threading.current_thread()
            return MultimodalPrompt(prompt + [1000] * 10 * len(images), [], "pixels")

        change_info(engine, vision=ImageProcessor(3, process))
        return engine

    return start


async def test_tokenizing_counts_an_images_tokens(sighted):
    engine, body = await sighted(), {"messages": shown(picture(RED), "What?")}
    expected = (await engine.ask(**body))["prompt_token_ids"]
    assert engine.responder._planner.tokens_of(row_of(body)) == expected


async def test_a_forced_tools_result_keeps_its_image_though_the_model_has_no_tools(sighted):
    engine, forced = await sighted(), {"tools": [TIDES], "tool_choice": "required"}
    chat = [*shown("Look."), *shown(picture(RED), "A map.", role="tool")]
    text, _ = await engine.prompt(chat, **forced)
    assert len(engine.images) == 1
    assert text.index("Look.") < text.index("The function returned:") < text.index("A map.")


async def test_a_text_model_refuses_an_image_by_name(parrot):
    with pytest.raises(Refusal, match="only text, and no image_url") as caught:
        await (await parrot()).ask(messages=shown(picture(RED)))
    assert (caught.value.param, caught.value.code) == (AT, "unsupported_parameter")


@pytest.mark.parametrize(("model", "role"), [("seer", "tool"), ("plain", "user")])
async def test_an_image_that_the_template_would_drop_is_refused(sighted, model, role):
    with pytest.raises(Refusal, match="chat template"):
        await (await sighted(model)).ask(messages=shown(picture(RED), role=role))


@pytest.mark.parametrize(
    ("model", "token"), [("seer", "<image>"), ("gemma-3-4b", "<start_of_image>")]
)
async def test_images_keep_their_places_and_text_cannot_spell_one(sighted, model, token):
    engine = await sighted(model)
    blue = Image.new("RGB", (4, 4), "blue")
    parts = (f"a{token}", picture(RED), token[:3], token[3:], picture(blue), "b")
    past = [*shown(token), {"role": "assistant", "content": token}]
    text, tokens = await engine.prompt([*past, *shown(*parts)])
    assert f"a{token}{token}{token[:3]}\n{token[3:]}{token}b" in text
    assert tokens.count(token) == 2
    assert [image.getpixel((0, 0)) for image in engine.images] == [(255, 0, 0), (0, 0, 255)]
    assert engine.thread is not threading.current_thread()
    assert engine.samplings[0].media == "pixels"


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(RED, exif=exif)


@pytest.mark.parametrize(
    ("part", "size", "colour"),
    [
        *((picture(encoded(RED, kind)), (8, 4), (255, 0, 0)) for kind in ("JPEG", "WEBP", "GIF")),
        (picture(rescanned(0)), (8, 4), (255, 0, 0)),
        (picture(sideways()), (4, 8), (255, 0, 0)),
        (picture(Image.new("RGBA", (2, 2))), (2, 2), (255, 255, 255)),
        (picture(Image.new("I;16", (2, 2), 0x8000)), (2, 2), (128, 128, 128)),
        (picture(RED.resize((1024, 512)), detail="low"), (512, 256), (255, 0, 0)),
        (
            {
                "type": "image_url",
                "image_url": "DATA:;base64,"
                + base64.encodebytes(encoded(RED)).decode().strip("=\n"),
            },
            (8, 4),
            (255, 0, 0),
        ),
    ],
)
async def test_the_model_is_shown_what_a_viewer_shows(sighted, part, size, colour):
    engine = await sighted()
    await engine.ask(messages=shown(part))
    (image,) = engine.images
    assert (image.size, image.getpixel((0, 0))) == (size, pytest.approx(colour, abs=3))


@pytest.mark.parametrize(
    ("parts", "says"),
    [
        ([picture(b"")], "not a PNG"),
        ([picture(encoded(RED, "TIFF"))], "not a PNG"),
        ([picture(encoded(RED)[:45])], "damaged"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,é"}], "damaged"),
        ([picture(claiming(9000, 9000))], "pixels"),
        ([picture(claiming(10**5, 10**5))], "pixels"),
        ([picture(claiming(6000, 6000))] * 3, "pixels"),
        ([picture(claiming(1, 10**6))], "200 times"),
        ([picture(encoded(RED, "GIF", append_images=[RED.rotate(45)], save_all=True))], "animated"),
        ([picture(rescanned(100))], "more than 100 scans"),
        ([picture(RED)] * 4, "limit_mm_per_prompt"),
    ],
)
async def test_a_bad_image_is_refused_at_its_place(sighted, parts, says):
    engine = await sighted()
    with pytest.raises(Refusal, match=says) as caught:
        await engine.ask(messages=shown(*parts))
    assert (caught.value.param, caught.value.status) == (f"{AT[:-2]}{len(parts) - 1}]", 400)
    assert not engine.samplings


async def test_images_that_take_too_long_to_decode_are_refused(sighted, monkeypatch):
    monkeypatch.setattr(images, "IMAGE_SECONDS", 0.01)
    data, empty = encoded(RED), b"\0\0\0\0abCd" + struct.pack(">I", zlib.crc32(b"abCd"))
    with pytest.raises(Refusal, match="of CPU time to decode") as caught:
        await (await sighted()).ask(messages=shown(picture(data[:33] + empty * 10**6 + data[33:])))
    assert caught.value.code == "invalid_image"
