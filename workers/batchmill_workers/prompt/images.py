"""Decodes the images in a request. Sizes are judged from headers, before any pixel is read."""

import base64
import contextlib
import io
import itertools
import re
from collections.abc import Iterator

from PIL import Image, ImageOps, UnidentifiedImageError

from batchmill.protocol import ImageUrl, Refusal, excerpt
from batchmill_workers.limits import Budget, OverBudget

MAX_PIXELS = 80_000_000  # in one row
MAX_RATIO = 200  # a processor that enlarges the shorter side makes a thin image enormous
MAX_JPEG_SCANS = 100  # each is a pass over all the pixels, and encoders write about ten
IMAGE_SECONDS = 20.0  # for a row. A file can hold millions of empty chunks.
_USUAL_SECONDS = 2.0
_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # OpenAI's. Some of Pillow's others run programs.
_LOW_DETAIL = (512, 512)


def decode(images: dict[str, ImageUrl]) -> list[Image.Image]:
    """Each image as a viewer shows it, in RGB. The keys say where they stand in the request."""
    try:
        return Budget(IMAGE_SECONDS, _USUAL_SECONDS).run(lambda: _decode(images))
    except OverBudget:
        message = f"the images take more than {IMAGE_SECONDS:g} s of CPU time to decode"
        raise Refusal(
            f"{message}; save them again, or smaller", param="messages", code="invalid_image"
        ) from None


def _decode(images: dict[str, ImageUrl]) -> list[Image.Image]:
    opened, pixels = {}, 0
    for at, given in images.items():
        with _blamed_on(at):
            # Either alphabet will do, with or without padding and line breaks.
            data = base64.urlsafe_b64decode(given.url.partition(",")[2] + "==")
            image = opened[at] = Image.open(io.BytesIO(data), formats=_FORMATS)
            pixels += image.width * image.height
            if pixels > MAX_PIXELS:
                raise Image.DecompressionBombError
            if max(image.size) > MAX_RATIO * min(image.size):
                raise _refusal(at, f"has one side over {MAX_RATIO} times the other; crop it")
            # A camera's JPEG can have previews as further frames.
            if getattr(image, "is_animated", False) and image.format != "MPO":
                raise _refusal(at, "is animated; send single frames")
            if any(itertools.islice(_SCAN.finditer(data), MAX_JPEG_SCANS, None)):
                raise _refusal(at, f"has more than {MAX_JPEG_SCANS} scans; save it again")
    decoded = []
    for at, image in opened.items():
        with _blamed_on(at):
            decoded.append(_as_shown(image))
        if images[at].detail == "low":
            decoded[-1].thumbnail(_LOW_DETAIL)
    return decoded


def _as_shown(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "I;16":
        image = image.point(lambda level: level / 256)  # converting alone would clip it to white
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def _blamed_on(at: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _refusal(at, f"takes the row over {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        raise _refusal(at, "is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # decoders raise all kinds
        raise _refusal(at, f"is damaged: {excerpt(str(error))}") from None


def _refusal(at: str, problem: str) -> Refusal:
    return Refusal(f"`{at}`: the image {problem}", param=at, code="invalid_image")
