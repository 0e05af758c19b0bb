"""One entry of the service config's `owners` block."""

from typing import Annotated

from msgspec import Meta, Struct

Limit = Annotated[int, Meta(ge=0, le=2**53)] | None  # None: no limit


class OwnerConfig(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The scripts in Redis read these by name."""

    admin: bool = False  # sees and acts on every owner's batches, usage and the fleet
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1  # of its share of a busy model
    max_priority: Limit = None
    max_pending_rows: Limit = None
    max_stored_bytes: Limit = None
    tokens_per_day: Limit = None
