"""Bearer keys: where they come from, whose a key is, and when there may be none."""

import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from pathlib import Path

import structlog

from batchmill.config import ServiceConfig, is_loopback
from batchmill.protocol import InvalidInput

KEYS_VARIABLE = "BATCHMILL_API_KEYS"
KEYS_FILE_VARIABLE = "BATCHMILL_API_KEYS_FILE"


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _parse(text: str, source: str, comment: str = "\0") -> tuple[dict[bytes, str], list[str]]:
    """Whose each key is, and what is wrong with any others. Any part of those might be secret."""
    owners: dict[bytes, str] = {}
    problems, shared = [], set()
    for place, pair in enumerate(filter(str.strip, re.split(r"[,\n]", text)), 1):
        name, _, secret = (part.strip() for part in pair.partition(":"))
        if name.startswith(comment):
            continue
        where = f"entry {place} of {source}"
        if not name.isprintable() or not name or not re.fullmatch(r"[!-~]+", secret):
            problems.append(
                f"{where} is not NAME:SECRET with a secret of visible ASCII characters; "
                "separate entries with commas or newlines"
            )
        elif owners.setdefault(_digest(secret), name) != name:
            problems.append(f"{where} repeats another owner's secret; give each their own")
            shared.add(_digest(secret))
    return {digest: name for digest, name in owners.items() if digest not in shared}, problems


class KeysUnreadable(InvalidInput):
    pass


class Keys:
    """An owner may have several keys, so that one can be replaced without a gap.

    The file is read for each request. A bad entry in it stops a start, but later only that key.
    """

    def __init__(self, text: str, file: Path | None = None) -> None:
        self._given, problems = _parse(text, KEYS_VARIABLE)
        self._file = file
        self._content: bytes | None = None
        self._in_file: dict[bytes, str] = {}
        for problem in problems + self._read_file():
            raise InvalidInput(problem)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str] = os.environ) -> "Keys":
        file = environment.get(KEYS_FILE_VARIABLE)
        return cls(environment.get(KEYS_VARIABLE, ""), Path(file).expanduser() if file else None)

    def __bool__(self) -> bool:
        return bool(self._given or self._file)

    def owner_of(self, secret: str) -> str | None:
        """Digests are compared, and all of them, so the time taken tells nothing of any key."""
        for problem in self._read_file():
            structlog.get_logger().error("key_ignored", cause=problem)
        given, owners = _digest(secret), self._in_file | self._given
        found = [name for known, name in owners.items() if hmac.compare_digest(known, given)]
        return found[0] if found else None

    def _read_file(self) -> list[str]:
        """Return its problems, if it has changed."""
        if self._file is None:
            return []
        try:
            content = self._file.read_bytes()
            if content == self._content:
                return []
            lines = content.decode("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
            raise KeysUnreadable(f"cannot read the keys in {self._file}: {cause}") from None
        if not (content.strip() or self._given):  # as for a moment, while an editor saves it
            raise KeysUnreadable(f"{self._file} has no keys")
        entries = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
        (self._in_file, problems), self._content = _parse(entries, str(self._file), "#"), content
        return problems


def check_exposure(config: ServiceConfig) -> None:
    """Refuse malformed keys, and an API that other machines could use without one."""
    http = config.http
    if http and not (Keys.from_environment() or is_loopback(http.host) or http.allow_anonymous):
        raise InvalidInput(
            f"the HTTP API would listen on {http.host} with no key; set {KEYS_VARIABLE} to "
            "NAME:SECRET, or let anyone in with --allow-anonymous (`http.allow_anonymous`)"
        )
