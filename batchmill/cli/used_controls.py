"""Finds the controls that a run's rows use, which its model's config then has to list."""

from pathlib import Path

import msgspec

from batchmill.protocol import LISTED_CONTROLS, ChatRequest, ListedControl

_FILE = "controls"
_KEYS = {name: f'"{name}":'.encode() for name in LISTED_CONTROLS}
_PLAIN = ChatRequest()


class UsedControls:
    """The state folder remembers them, since a retry does not read the rows again."""

    def __init__(self, folder: Path, output: str) -> None:
        """`output` is the label of the run's batches."""
        self._file = folder / (f"{_FILE}-{output}" if output else _FILE)
        known = self._file.read_text().split() if self._file.exists() else []
        self._unseen = {name: key for name, key in _KEYS.items() if name not in known}

    def forget(self) -> None:
        self._file.unlink(missing_ok=True)
        self._unseen = dict(_KEYS)

    def see(self, body: bytes) -> None:
        """Takes a request, or some of its fields, as JSON."""
        for name in [name for name, key in self._unseen.items() if key in body]:
            if msgspec.json.decode(body).get(name) not in (None, getattr(_PLAIN, name)):
                self._unseen = {n: key for n, key in self._unseen.items() if n != name}
                self._file.write_text(" ".join(self.listed))

    @property
    def unseen(self) -> int:
        return len(self._unseen)

    @property
    def listed(self) -> list[ListedControl]:
        return [name for name in LISTED_CONTROLS if name not in self._unseen]
