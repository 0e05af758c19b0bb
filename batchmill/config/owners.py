"""One entry of the service config's `owners` block."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

Limit = Annotated[int, Meta(ge=0, le=2**53)] | UnsetType | None  # None: no limit


class OwnerConfig(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What is not set comes from `default`. The scripts in Redis read these by name."""

    admin: bool = False  # sees and acts on every owner's batches, usage and the fleet
    weight: Annotated[float, Meta(ge=0.001, le=1000)] | UnsetType = UNSET  # else 1
    max_priority: Limit = UNSET  # up to which its batches pass other owners'; else 0
    max_pending_rows: Limit = UNSET
    max_stored_bytes: Limit = UNSET
    max_redis_bytes: Limit = UNSET
    tokens_per_day: Limit = UNSET
