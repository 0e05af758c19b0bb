"""Tool calls in formats that address a message to a function."""

import json
from typing import Any

from batchmill.messages import Function
from batchmill_workers import formats
from batchmill_workers.calls import Block, Call
from batchmill_workers.markers import CHANNEL, MESSAGE, RECIPIENT

_KINDS = ("", " json", " <|constrain|>json")


class ChannelFormat:
    @property
    def name(self) -> str:
        return "channels"

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        """A message's text holds no calls: its header makes it one."""
        return []

    def write(self, calls: list[Call]) -> str:
        return "".join(
            f"{RECIPIENT}{call.name}{CHANNEL}commentary json{MESSAGE}"
            + json.dumps(call.arguments, ensure_ascii=False)
            for call in calls
        )

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any]:
        """One call, since its closing token ends the turn. Models address it in two ways."""
        channel = f"{CHANNEL}commentary"
        kind = formats.either(*(formats.text(f"{kind}{MESSAGE}") for kind in _KINDS))
        calls = []
        for tool in tools:
            address = RECIPIENT + tool.name
            header = formats.either(
                formats.text(channel + address), formats.text(address + channel)
            )
            calls.append(formats.series(header, kind, formats.arguments_of(tool)))
        return formats.either(*calls)
