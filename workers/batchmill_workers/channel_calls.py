"""Tool calls in formats that address a message to a function."""

import json
from typing import Any

from msgspec import Struct

from batchmill.messages import Function
from batchmill_workers import formats
from batchmill_workers.calls import Block, Call
from batchmill_workers.formats import Format
from batchmill_workers.markers import CHANNEL, MESSAGE, RECIPIENT
from batchmill_workers.profile import Pair

_CONSTRAIN = "<|constrain|>"


class ChannelFormat(Struct, frozen=True):
    pair: Pair
    token_ids: dict[str, int]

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
        channel = formats.series(self._token(CHANNEL), formats.text("commentary"))
        kind = formats.optional(
            formats.series(
                formats.text(" "), formats.optional(self._token(_CONSTRAIN)), formats.text("json")
            )
        )
        calls = []
        for tool in tools:
            address = formats.text(RECIPIENT + tool.name)
            header = formats.either(
                formats.series(channel, address), formats.series(address, channel)
            )
            body = formats.arguments_of(tool)
            calls.append(formats.series(header, kind, self._token(MESSAGE), body))
        return formats.either(*calls)

    def _token(self, spelling: str) -> Format:
        return formats.token(spelling, self.token_ids.get(spelling))
