"""One entry of the service config's `models` block."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Name = Annotated[str, Meta(min_length=1)]


class Replicas(Struct, frozen=True, forbid_unknown_fields=True):
    min: Annotated[int, Meta(ge=0)] = 1
    max: Annotated[int, Meta(ge=1)] | None = None  # None: as many as the GPUs hold

    def __post_init__(self) -> None:
        if self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")


class ModelConfig(Struct, frozen=True, forbid_unknown_fields=True):
    source: Name  # a hub name or a folder
    engine: dict[str, Any] = {}  # vLLM's engine arguments
    aliases: list[Name] = []
    replicas: Replicas = Replicas()
    defaults: dict[str, Any] = {}  # request fields for rows that omit them

    def names(self, name: str) -> list[str]:
        """Every name by which a row can ask for this model, its own first."""
        return [name, *self.aliases]
