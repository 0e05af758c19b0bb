"""Reading an upload's multipart form as it arrives. Starlette would spool the file to disk."""

from collections.abc import AsyncIterator

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from batchmill_router.api.http.bodies import pieces_of
from batchmill_router.api.http.errors import ApiError

FIELDS = ("purpose", "expires_after[anchor]", "expires_after[seconds]")
MAX_OTHER_BYTES = 64 << 10  # in all of the form but the file


class UploadForm:
    """`fields` fills as the request is read, so it is whole only after the file's bytes."""

    def __init__(
        self, request: Request, file: str = "file", fields: tuple[str, ...] = FIELDS
    ) -> None:
        wanted = f"the fields `purpose` and `{file}`" if fields else f"the field `{file}`"
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise ApiError(400, f"send multipart/form-data, with {wanted}")
        self._request = request
        self._file, self._others = file, fields
        self._boundary = options[b"boundary"]
        self.fields: dict[str, str] = {}
        self.filename: str | None = None
        self._header, self._value = bytearray(), bytearray()
        self._name = ""
        self._pieces: list[bytes] = []
        self._other_bytes = 0
        self._ended = False

    async def file_bytes(self) -> AsyncIterator[bytes]:
        try:
            parser = MultipartParser(
                self._boundary,
                {
                    "on_header_field": lambda *span: self._keep(self._header, *span),
                    "on_header_value": lambda *span: self._keep(self._value, *span),
                    "on_header_end": self._header_ends,
                    "on_part_data": self._data,
                    "on_part_end": self._part_ends,
                    "on_end": self._form_ends,
                },
            )
            async for received in pieces_of(self._request):
                parser.write(received)
                while self._pieces:
                    yield self._pieces.pop(0)
        except FormParserError as error:
            raise ApiError(400, f"the multipart form is malformed: {error}") from error
        if not self._ended:
            raise ApiError(400, "the multipart form was cut short; upload the file again")
        if self.filename is None:
            raise ApiError(400, f"the form has no `{self._file}`", param=self._file)

    def _keep(self, into: bytearray, data: bytes, start: int, end: int) -> None:
        self._other_bytes += end - start
        if self._other_bytes > MAX_OTHER_BYTES:
            raise ApiError(413, "the form's fields are too long; the rows belong in `file`")
        into += data[start:end]

    def _header_ends(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(bytes(self._value))[1]
            self._begin(
                options.get(b"name", b"").decode(errors="replace"), options.get(b"filename")
            )
        self._header.clear()
        self._value.clear()

    def _begin(self, name: str, filename: bytes | None) -> None:
        if name not in (self._file, *self._others):
            raise ApiError(400, f"unknown form field `{name}`", param=name)
        if name in self.fields:
            raise ApiError(400, f"the form has `{name}` twice; send one", param=name)
        if name == self._file:
            if filename is None:
                raise ApiError(
                    400, f"`{name}` must be a file; with curl, -F {name}=@PATH", param=self._file
                )
            self.filename = filename.decode(errors="replace")
        self._name = name

    def _data(self, data: bytes, start: int, end: int) -> None:
        if self._name == self._file:
            self._pieces.append(data[start:end])
        else:
            self._keep(self._value, data, start, end)

    def _part_ends(self) -> None:
        if not self._name:
            raise ApiError(400, "a part of the form has no Content-Disposition with its name")
        self.fields[self._name], self._name = self._value.decode(errors="replace"), ""
        self._value.clear()

    def _form_ends(self) -> None:
        self._ended = True
