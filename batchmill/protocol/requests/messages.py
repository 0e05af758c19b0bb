"""The conversation in a request: its messages and the tools on offer."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from batchmill.protocol.errors import Refusal, excerpt

Name = Annotated[str, Meta(min_length=1)]

_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


class ImageUrl(Struct, frozen=True, forbid_unknown_fields=True):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class Part(Struct, frozen=True):
    """One part of a message's content. Other keys are hints for a provider's cache."""

    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None

    @property
    def image(self) -> ImageUrl | None:
        if self.type != "image_url":
            return None
        return ImageUrl(self.image_url) if isinstance(self.image_url, str) else self.image_url


class FunctionCall(Struct, frozen=True):
    name: Name
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, frozen=True):
    """A call in the history. SDKs add keys of their own, such as `index`."""

    function: FunctionCall
    id: str | None = None
    type: Literal["function"] | None = None


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the same as `reasoning`
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    # OpenAI's SDK derives these two from `content`, so they add nothing to a prompt.
    annotations: Any = None
    parsed: Any = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "\n".join(part.text or "" for part in self.content if part.type == "text")
        return self.content or self.refusal or ""


class Function(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Struct, frozen=True, forbid_unknown_fields=True):
    name: Name


class NamedTool(Struct, frozen=True, forbid_unknown_fields=True):
    function: FunctionName
    type: Literal["function"] = "function"


def check_message(message: Message, index: int) -> None:
    if isinstance(message.content, list):
        for number, part in enumerate(message.content):
            if part.type != "text" or part.text is None:
                _check_image(part, message.role, f"messages[{index}].content[{number}]")
    if message.role != "assistant":
        at = f"messages[{index}]"
        if message.content is None:
            raise Refusal(f"`{at}` has no `content`", param=f"{at}.content")
        if message.tool_calls or message.reasoning or message.reasoning_content:
            raise Refusal(f"`{at}`: only the assistant has `tool_calls` or `reasoning`", param=at)


def _check_image(part: Part, role: str, at: str) -> None:
    if part.type not in ("text", "image_url"):
        kind = excerpt(part.type)
        problem = f"`{at}`: parts of type `{kind}` are not supported, only text and image_url"
        raise Refusal(problem, param=at, code="unsupported_parameter")
    if (image := part.image) is None:
        raise Refusal(f"`{at}` has no `{part.type}`", param=at)
    if role not in ("user", "tool"):
        raise Refusal(f"`{at}`: only user and tool messages can hold an image_url", param=at)
    if not _DATA_URL.match(image.url):
        raise Refusal(
            f"`{at}`: an image_url is never fetched; send the image itself,"
            " as data:image/png;base64,...",
            param=at,
            code="invalid_image_url",
        )
