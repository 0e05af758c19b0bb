"""Serving the files in `static/`. They hold no data, so they need no key."""

import zlib
from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from batchmill_router.console.origins import is_from_elsewhere, names_loopback

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'self'; frame-src 'self'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


@cache
def _files() -> dict[str, bytes]:
    folder = files("batchmill_router.console") / "static"
    return {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _TYPES}


def page_routes(is_local: bool) -> list[Route]:
    """Every address in the pages is relative, so a proxy can put them under a prefix."""

    async def page(request: Request) -> Response:
        name, headers = request.path_params.get("name", "index.html"), request.headers
        is_link = name == "index.html" and headers.get("sec-fetch-mode") == "navigate"
        if is_local and not names_loopback(headers):
            return PlainTextResponse("Open the console as localhost or 127.0.0.1.", 403)
        if is_from_elsewhere(headers) and not is_link:
            return PlainTextResponse("Other sites cannot use the console.", 403)
        if (content := _files().get(name)) is None:
            return PlainTextResponse("The console has no such file.", 404)
        tagged = _HEADERS | {"etag": f'"{zlib.crc32(content):x}"'}
        if headers.get("if-none-match") == tagged["etag"]:
            return Response(status_code=304, headers=tagged)
        return Response(content, headers=tagged, media_type=_TYPES[PurePath(name).suffix])

    async def to_console(request: Request) -> Response:
        return RedirectResponse("console" if request.url.path == "/" else "../console")

    aliases = [Route(path, to_console) for path in ("/", "/console/", "/console/index.html")]
    return [*aliases, Route("/console", page), Route("/console/{name}", page)]
