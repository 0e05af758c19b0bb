"""A call that is forced on a model which takes no tools. Its whole answer is the arguments."""

import json
from typing import Any

from batchmill.protocol import Function
from batchmill_workers.engines import tags
from batchmill_workers.toolcalls.calls import Block, Call, as_arguments


class BareArguments:
    """Only for a request with one function to call, since no name is written."""

    name = "arguments"

    def read(self, answer: str, tools: list[Function], cut: bool) -> list[Block]:
        arguments = as_arguments(answer) if answer.strip() else None
        return (
            [] if arguments is None else [Block(0, len(answer), [Call(tools[0].name, arguments)])]
        )

    def settled(self, answer: str) -> int:
        return 0

    def write(self, calls: list[Call]) -> str:
        return "\n".join(json.dumps(call.arguments, ensure_ascii=False) for call in calls)

    def grammar(self, tools: list[Function], several: bool) -> dict[str, Any]:
        return tags.arguments_of(tools[0])


BARE_ARGUMENTS = BareArguments()
