"""What a template passes to `image()`, as a part of a message. Only its content is sent."""

import base64
import os
import re
from collections.abc import Mapping
from pathlib import Path
from stat import S_ISREG
from typing import Any
from urllib.parse import unquote

from msgspec import Struct

from batchmill.inputs.files import InputFile, content_of, explained, is_url, shown
from batchmill.protocol import InvalidInput, Refusal, check_counts, excerpt

# PNG, JPEG, GIF, WebP and WAV, TIFF, BMP, AVIF and MP4, PDF, and FLAC, Ogg and MP3, in base64.
MEDIA = re.compile(
    r"(?:data:(?:image|audio|video)/[\w.+-]+;base64,|iVBORw0KGg|/9j/|_9j_|R0lGOD|UklGR|SUkqA|TU0AK"
    r"|Qk[0-3].{5}AAAA|AAAA.GZ0eX|JVBERi0|ZkxhQ|T2dnUw|SUQz[A-B])[A-Za-z0-9+/_-]{24,}+=*"
)
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF.{4}WEBPVP8)"
    rb"|(?P<gif>GIF8[79]a.{0,1024}\0)",  # text can start with these letters, but has no zero byte
    re.DOTALL,
)
_HOST = re.compile(r"[\w+]+://[^/]*/")
_LONGEST_PATH = 4096


class ImageCell(str):
    """What `image()` prints. Its type sets it apart from text, so no cell can pass for one."""

    source: str  # a path, a URL, or bytes, which in a record are base64
    detail: str | None

    def __str__(self) -> str:
        return self  # Jinja calls `str` on all that it prints


def image_cell(cell: object, detail: object = None) -> ImageCell:
    """A template's `image()`. It reads nothing, so a template has no way to a file's content."""
    if isinstance(cell, dict):  # Hugging Face keeps an image as its bytes, its path or both
        cell = f"data:,{cell['bytes']}" if cell.get("bytes") else cell.get("path", cell)
    if not (isinstance(cell, str) and cell.strip()):
        given = "" if cell is None else excerpt(str(cell).strip())
        raise _bad_image(f"image() takes one path, bytes or image, not {given or 'an empty cell'}")
    printed = ImageCell()
    printed.source, printed.detail = str(cell), None if detail is None else str(detail)
    return printed


def image_type_of(content: bytes) -> str | None:
    """None unless it starts as a format that a replica decodes."""
    found = _SIGNATURE.match(content)
    return f"image/{found.lastgroup}" if found else None


class ImageReader(Struct, frozen=True):
    # The template's own strings. A table may come from elsewhere, so its cells can neither choose a
    # host nor leave a folder that these name.
    strings: tuple[str, ...]
    opens_files: bool  # a service's disk and network are not its caller's

    def parts_of(self, pieces: list[str], held: Mapping[str, bytes]) -> list[dict[str, Any]]:
        """A message's content. `held` has the files that are read already, by their paths."""
        parts: list[dict[str, Any]] = []
        size = 0
        for piece in pieces:
            if isinstance(piece, ImageCell):
                url = self._data_url(piece.source, held)
                check_counts(characters=(size := size + len(url)))
                detail = {} if piece.detail is None else {"detail": piece.detail}
                parts.append({"type": "image_url", "image_url": {"url": url} | detail})
            elif piece:
                parts.append({"type": "text", "text": piece})
        return parts

    def _data_url(self, source: str, held: Mapping[str, bytes]) -> str:
        if source in held:
            name, content = source, held[source]
        elif _is_content(source.lstrip()):
            name, content = "the cell", _decoded(source)
        else:
            try:
                file = self._file_at(source.strip())
                name, content = file.name, content_of(file)
            except InvalidInput as error:
                raise _bad_image(str(error)) from None
        if not (kind := image_type_of(content)):
            raise _bad_image(f"{name} is not a PNG, JPEG, WebP or GIF image")
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    def _file_at(self, address: str) -> InputFile:
        name = excerpt(shown(address), 300)
        if not self.opens_files:
            raise _not_fetched(
                f"a service opens no path or URL for image(), such as {name}; put the image's "
                "bytes into the cell, or submit the table from the machine that has the images"
            )
        if not is_url(address):
            self._check_within_folder(address, name)
            path = Path(os.path.expanduser(address)).absolute()  # noqa: PTH111
            with explained(excerpt(shown(str(path)), 300)):
                if not S_ISREG(path.stat().st_mode):  # a pipe would keep its reader waiting
                    raise ValueError("it is not a file")
            return InputFile(str(path))
        hosts = tuple(found[0] for each in self.strings if (found := _HOST.match(each)))
        # To fsspec, `::` starts a further URL.
        if not address.startswith(hosts) or "::" in address or "/../" in address:
            raise _not_fetched(
                f"{name} is not fetched, since only a cell names it; write its host or bucket "
                "into the template, as in {{ image('s3://bucket/' ~ key) }}"
            )
        return InputFile(address)

    def _check_within_folder(self, path: str, name: str) -> None:
        folders = (each[: each.rfind("/") + 1] for each in self.strings)
        named = min((each for each in folders if each and path.startswith(each)), default="")
        if named and os.path.normpath(f"./{path.removeprefix(named)}").startswith("../"):
            raise _not_fetched(
                f"{name} is not read, since it is outside {named}, which the template names; "
                "start the template's path from a folder that holds every image"
            )


def _is_content(source: str) -> bool:
    is_too_long = len(source) > _LONGEST_PATH and not is_url(source[:_LONGEST_PATH])
    return is_too_long or source.startswith("data:") or bool(MEDIA.match(source))


def _decoded(source: str) -> bytes:
    try:
        # This takes either alphabet. `b64decode` would drop each `-` and `_`, and garble the image.
        return base64.urlsafe_b64decode(unquote(source.rpartition(",")[2]) + "==")
    except ValueError:
        return b""


def _bad_image(message: str) -> Refusal:
    return Refusal(message, code="invalid_image")


def _not_fetched(message: str) -> Refusal:
    return Refusal(message, code="invalid_image_url")
