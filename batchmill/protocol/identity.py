"""What makes a model's answers what they are. A cache keeps each answer under this."""

from msgspec import Struct

# The parts that must be the same for an answer to be used again, as a person is told of them.
KEY_PARTS = {
    "files": "the model's files",
    "adapter": "the adapter",
    "template": "the chat template",
    "profile": "the profile",
    "engine": "the engine's arguments",
    "defaults": "the model's defaults",
    "prompting": "the way that this release writes prompts",
}


class ModelIdentity(Struct, frozen=True, array_like=True, gc=False):
    """A digest for each part. This is stored, so a new part goes last and needs a default."""

    files: str  # the hub's commit, or a folder's weights, metadata and code
    adapter: str
    template: str
    profile: str
    engine: str
    defaults: str
    prompting: str
    context: str  # it matters only to an answer or a prompt that the context has cut
    # These turn tokens into a message. After a change, an answer's tokens are read again.
    parser: str
    tool_format: str
    reasoning_format: str

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(getattr(self, part) for part in KEY_PARTS)

    def parses_like(self, other: "ModelIdentity") -> bool:
        parts = ("parser", "tool_format", "reasoning_format")
        return all(getattr(self, part) == getattr(other, part) for part in parts)

    def changes_from(self, other: "ModelIdentity") -> list[str]:
        pairs = zip(KEY_PARTS.values(), self.key, other.key, strict=True)
        return [words for words, now, before in pairs if now != before]
