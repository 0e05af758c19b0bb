"""Which parts of a folder stay, which must go, and which are still to be made."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

from batchmill.outputs.folder.manifest import PartRecord
from batchmill.outputs.folder.shards import Shard


class ShardToRead(Struct, frozen=True):
    shard: Shard
    finished: frozenset[int]  # the numbers of its parts that stay


class FolderPlan(Struct, frozen=True):
    """A part that neither stays nor is stale shows until it is replaced."""

    staying: list[PartRecord]
    stale: list[PartRecord]
    to_read: list[ShardToRead]


def plan_for(
    shards: Sequence[Shard], parts: Iterable[PartRecord], settings: str | None
) -> FolderPlan:
    """With no `settings` that could tell a part's content, every part is stale."""
    versions = {shard.inputs[0]: shard.version for shard in shards}
    current: dict[str, list[PartRecord]] = defaultdict(list)
    plan = FolderPlan([], [], [])
    for part in parts:
        if part.version and part.version == versions.get(part.input) and part.settings == settings:
            current[part.input].append(part)
        else:
            plan.stale.append(part)
    for shard in shards:
        its = [] if shard.names_images else current[shard.inputs[0]]
        finished = [part for part in its if part.finished and part.exact]
        plan.staying.extend(finished)
        if not any(part.last and part.number + 1 == len(finished) for part in finished):
            plan.to_read.append(ShardToRead(shard, frozenset(part.number for part in finished)))
    return plan


def plan_for_inexact(shards: Sequence[Shard], parts: Iterable[PartRecord]) -> FolderPlan:
    """Once every shard has been read. One with no version, such as a pipe, is not read twice."""
    its: dict[str, list[PartRecord]] = defaultdict(list)
    for part in parts:
        its[part.input].append(part)
    plan = FolderPlan([], [], [])
    for shard in shards:
        staying = [part for part in its[shard.inputs[0]] if part.exact or not shard.version]
        plan.staying.extend(staying)
        if len(staying) < len(its[shard.inputs[0]]):
            plan.to_read.append(ShardToRead(shard, frozenset(part.number for part in staying)))
    return plan
