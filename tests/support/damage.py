"""Harming a batch's stored objects, whether they are in Redis or in a folder."""

import redis
import zstandard

from batchmill.protocol.stored import Row
from batchmill.store.packed import decompress, unpack


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


# Each gives an object's new bytes, or None to remove it. A few bits of the header mean nothing.
HARMS = {
    "flip": lambda data, random: flipped(data, random.randrange(8 * 12, 8 * len(data))),
    "truncate": lambda data, random: data[: random.randrange(1, len(data))],
    "empty": lambda data, random: b"",
    "remove": lambda data, random: None,
}


def without_checksum(data, random):
    """As the first release wrote it."""
    return zstandard.compress(decompress(data))


class Objects:
    """An object's kind is "rows", "results" or "ids"."""

    def __init__(self, url, batch, folder):
        self.redis = redis.Redis.from_url(url)
        self.batch, self.folder = batch, folder

    @property
    def parcels(self):
        return int(self.redis.hget(f"batchmill:batch:{self.batch}", "parcels"))

    def all_sealed(self):
        return not self.redis.exists(f"batchmill:open:{self.batch}")

    def rows_in(self, parcel):
        return unpack(self.read("rows", parcel), list[Row])

    def read(self, kind, number):
        held = self.redis.hget(*self.place(kind, number))
        return self.path(held).read_bytes() if held.startswith(b"@") else held

    def harm(self, kind, number, how, random):
        held = self.redis.hget(*self.place(kind, number))
        data = how(self.read(kind, number), random)
        if not held.startswith(b"@") and data is None:
            self.redis.hdel(*self.place(kind, number))
        elif not held.startswith(b"@"):
            self.redis.hset(*self.place(kind, number), data)
        elif data is None:
            self.path(held).unlink()
        else:
            self.path(held).write_bytes(data)

    def place(self, kind, number):
        key = f"batchmill:{'results' if kind == 'results' else 'parcels'}:{self.batch}"
        return key, f"ids:{number}" if kind == "ids" else number

    def path(self, held):
        return self.folder / self.batch / held[1:].decode()
