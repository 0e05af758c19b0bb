"""Telling the console's own requests from those that another site makes a browser send."""

import re
from collections.abc import Mapping

from batchmill.config import is_loopback


def is_from_elsewhere(headers: Mapping[str, str]) -> bool:
    """A proxy may rewrite `Host`, so the browser's own word comes first. Programs send neither."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def names_loopback(headers: Mapping[str, str]) -> bool:
    """Any site can point a name of its own at loopback, and is then the same origin."""
    return is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]"))
