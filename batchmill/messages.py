"""The conversation in a request: its messages and the tools on offer."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1)]


class Part(Struct, frozen=True):
    """One part of a message's content. Other keys are hints for a provider's cache."""

    type: str
    text: str | None = None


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
            return "\n".join(part.text or "" for part in self.content)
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
