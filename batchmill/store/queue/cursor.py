"""A reader's place in a batch's results."""

from collections.abc import AsyncIterator

from msgspec import Struct

from batchmill.protocol import InvalidInput
from batchmill.store.queue.sources import Count, ParcelSource, Place


class StaleCursor(InvalidInput, status=409, code="stale_cursor", param="after"):
    pass


class Step(Struct, frozen=True):
    kind: str  # "sealed", or what `lua/advance.lua` says follows those
    parcels: dict[int, int]  # those to read, each with its rows that are done if it is open
    state: str  # the batch's
    total: int  # its rows


class Cursor(Struct, array_like=True):
    """HTTP clients hold these, so a new field goes last and needs a default."""

    batch: str
    retries: Count | None = None
    position: Count = 0  # in the list of sealed parcels
    rest: Count = 0  # after the batch's end, every parcel below this has been read
    given: dict[Count, bytes] = {}  # a parcel that a page took only in part -> a bit for each row

    async def steps(self, source: ParcelSource, count: int, once: bool) -> AsyncIterator[Step]:
        """Go as far as there are results. It passes a step only when asked for the next."""
        kind, scan = "", "0"
        while kind not in ("open", "end") or scan != "0":
            found = await source.advance(Place(self.position, self.rest, scan, count, once))
            scan = scan if found.follows == "more" else found.scan
            if self.retries not in (None, found.retries):
                raise StaleCursor(f"{self.batch} has been retried since; read it from the start")
            self.retries, kind = found.retries, found.follows
            yield Step("sealed", dict.fromkeys(found.sealed, 0), found.state, found.total)
            self.position = found.position
            yield Step(kind, dict(found.parcels), found.state, found.total)
            self.rest = found.rest
