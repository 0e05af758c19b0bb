"""What a folder records about its parts, and what its files are called.

Each part holds its own record in its footer, so that the two change in one step. The manifest
repeats those records, for people and so that a run need not open every part.
"""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from batchmill.outputs.lines import TableForm
from batchmill.protocol import ReadOptions, RowOptions
from batchmill.submit import overrides_of

FORMAT = 1
MANIFEST = "_manifest.json"
PRIVATE = "_batchmill"  # pandas passes over a name that starts so, and DuckDB over all but Parquet
WRITER = f"{PRIVATE}.writer"  # it names the run that is going on; each task adds its suffix
# Keys of a part's footer.
RECORD, COLUMNS = b"batchmill:part", b"batchmill:columns"

PART_NAME = re.compile(r"part-[\w-]*-[0-9a-f]{16}-\d{5,}\.parquet")
SIDECAR_NAME = re.compile(rf"{PRIVATE}/{PART_NAME.pattern}\.[0-9a-f]{{16}}")
# A URL's user and password, or its query, which a template may join to the rest. In JSON text.
_URL_SECRET = re.compile(r"""(?<=://)[^/\s'"\\]+(?=@)|(?<=\?)[\w%.-]+=[^\s'"\\]*""")


class Settings(Struct, frozen=True):
    """All that decides a part's content, besides its input."""

    model: dict[str, str]
    options: dict[str, Any]


class PartRecord(Struct, frozen=True, kw_only=True):
    name: str
    input: str  # a URL, or a path from the folder; of documents, the first
    files: int  # more than one only for documents
    version: str | None  # of the input, if it has a way to show a change
    number: int  # among the parts of that input
    last: bool
    settings: str  # a digest of the `Settings`
    trial: bool  # whether its run had a limit
    finished: bool  # whether running its rows again could not mend any
    rows: int
    failed: int
    cancelled: int
    flags: dict[str, int]
    sidecar: str
    exact: bool = True  # unless widening may have changed how a value is written
    columns: str = ""  # a digest of the `FolderColumns` in its footer
    stored: str | None = None  # the version of the part's own file; only the manifest has it


class Sidecar(Struct, frozen=True):
    """What is too large for a footer, which every reader loads."""

    inputs: list[str]
    keys: list[bytes]  # its rows' keys in the cache


class Manifest(Struct, frozen=True):
    batchmill: int  # the format
    model: dict[str, str]
    options: dict[str, Any]
    parts: list[PartRecord]


def digest_of(value: object) -> str:
    """The order of keys counts, as a schema's fields are answered in theirs."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]


def settings_of(
    model: Mapping[str, str],
    asked: RowOptions,
    form: TableForm,
    cache: str | None = None,
    program: str | None = None,
) -> Settings:
    """Only what was given is named, so that an option of a later release voids no part."""
    plain = asdict(ReadOptions())
    options = {name: it for name in plain if (it := getattr(asked, name)) != plain[name]}
    fields = dict(sorted(overrides_of(asked).items()))
    if salt := fields.get("cache_salt"):
        fields["cache_salt"] = digest_of(salt)
    others = {"set": fields, "no_dedupe": not asked.dedupe, "raw": form.raw, "columns": form.chosen}
    others |= {"cache": cache, "program": program}
    options |= {name: it for name, it in others.items() if it}
    return Settings(dict(sorted(model.items())), dict(sorted(options.items())))


def manifest_of(settings: Settings, parts: list[PartRecord]) -> bytes:
    options = _URL_SECRET.sub("…", msgspec.json.encode(settings.options).decode())
    manifest = Manifest(FORMAT, settings.model, msgspec.json.decode(options), parts)
    return msgspec.json.format(msgspec.json.encode(manifest), indent=1)


def input_digest_in(part: str) -> str:
    return part.rsplit("-", 2)[1]


def part_name(input: str, number: int) -> str:
    """The same for every run, so that a part replaces its forerunner in one step."""
    stem = input.rpartition("/")[2].partition(".")[0].removeprefix("part-")
    return f"part-{re.sub(r'[^A-Za-z0-9-]', '_', stem)[:60]}-{digest_of(input)}-{number:05}.parquet"
