"""Tool calls in formats that address a message to a function."""

import json
from typing import Any

from batchmill.protocol import Function
from batchmill_workers.engines import tags
from batchmill_workers.text import CHANNEL, MESSAGE, RECIPIENT
from batchmill_workers.toolcalls.calls import Block, Call

_KINDS = ("", " json", " <|constrain|>json")


class ChannelFormat:
    name = "channels"

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        """A message's text holds no calls: its header makes it one."""
        return []

    def settled(self, answer: str) -> int:
        return len(answer)

    def write(self, calls: list[Call]) -> str:
        return "".join(
            f"{RECIPIENT}{call.name}{CHANNEL}commentary json{MESSAGE}"
            + json.dumps(call.arguments, ensure_ascii=False)
            for call in calls
        )

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any]:
        """One call, since its closing token ends the turn. Models address it in two ways."""
        channel = f"{CHANNEL}commentary"
        kind = tags.either(*(tags.text(f"{kind}{MESSAGE}") for kind in _KINDS))
        calls = []
        for tool in tools:
            address = RECIPIENT + tool.name
            header = tags.either(tags.text(channel + address), tags.text(address + channel))
            calls.append(tags.series(header, kind, tags.arguments_of(tool)))
        return tags.either(*calls)
