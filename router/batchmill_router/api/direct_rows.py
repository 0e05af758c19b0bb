"""A direct request as the rows that answer it, and the way that its answer is streamed."""

import msgspec
from msgspec import Raw, Struct

from batchmill.config import ServiceConfig
from batchmill.protocol import (
    CHAT_URL,
    RESPONSES_URL,
    TEXT_URL,
    ParsedRow,
    Refusal,
    check_json,
    echo_of,
    overlay,
    parse_request,
    parse_row,
)
from batchmill.store import fleet
from batchmill_router.api.chunks import Chunks
from batchmill_router.api.http.errors import ApiError
from batchmill_router.api.prompt_lists import bodies_for, prompts_in
from batchmill_router.api.response_events import ResponseEvents


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None


class Streaming(Struct, frozen=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class DirectRows(Struct, frozen=True):
    """The lines that a batch file would have for a request."""

    lines: list[str]
    n: int = 1  # the choices of each, if there are several
    writer: Chunks | ResponseEvents | None = None  # if it is streamed

    @property
    def size(self) -> int:
        return sum(map(len, self.lines))


def direct_rows_of(text: str, url: str, config: ServiceConfig) -> DirectRows:
    try:
        check_json(text)
        fields = msgspec.json.decode(text, type=dict[str, Raw])
        how = msgspec.json.decode(text, type=Streaming)
        fields.pop("stream", None)
        if url == TEXT_URL and (prompts := prompts_in(fields)):
            n = _choices_of_each(fields, config)
            lines = [_line(url, body) for body in bodies_for(fields, prompts, n)]
        else:
            n, lines = 1, [_line(url, fields)]
        return DirectRows(lines, n, _writer_for(url, how, lines[0]) if how.stream else None)
    except Refusal as refusal:
        raise ApiError(
            refusal.status, str(refusal), param=refusal.param, code=refusal.code
        ) from None
    except msgspec.DecodeError as error:
        raise ApiError(
            400, f"the body must be a JSON request: {error}".replace("`$.", "`")
        ) from None


def _line(url: str, body: object) -> str:
    return msgspec.json.encode({"url": url, "body": body}).decode()


def _parsed(line: str) -> ParsedRow:
    parsed = parse_row(line, {})
    assert parsed
    if parsed.refusal:
        raise parsed.refusal
    return parsed


def _choices_of_each(fields: dict[str, Raw], config: ServiceConfig) -> int:
    parsed = _parsed(_line(TEXT_URL, {**fields, "prompt": ""}))
    name = fleet.model_for(parsed.model, config.names)
    defaults = {} if isinstance(name, Refusal) else config.models[config.names[name]].defaults
    return parse_request(overlay(defaults, msgspec.json.decode(parsed.body))).n


def _writer_for(url: str, how: Streaming, line: str) -> Chunks | ResponseEvents:
    if url == RESPONSES_URL:
        parsed = _parsed(line)
        request = parse_request(msgspec.json.decode(parsed.body))
        return ResponseEvents(echo_of(request), parsed.metadata)
    if url not in (CHAT_URL, TEXT_URL):
        problem = "`stream` is not supported here, only where text is generated"
        raise Refusal(problem, param="stream", code="unsupported_parameter")
    return Chunks(url == CHAT_URL, bool(how.stream_options and how.stream_options.include_usage))
