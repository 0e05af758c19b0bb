"""What results add to a batch's counters, and how the totals are read back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct, json
from msgspec.structs import asdict, astuple

from batchmill.protocol import EngineSpeed, Row, StoredResult, Usage

MICRO = 1_000_000  # Redis counts in whole numbers
GPU_TIME, COST = "gpu_us", "cost_micro"


class Spending(Struct, frozen=True, gc=False):
    """What a replica has lately spent on a batch."""

    gpu_seconds: float = 0
    cost: float = 0
    speed: EngineSpeed | None = None


def count(records: Iterable[StoredResult]) -> Counter[str]:
    marks: list[str] = []
    usages: dict[str, list[Usage]] = {"": [], "shared:": []}
    for record in records:
        error = record.error or record.retry_error
        if error and error.code == "engine_killer":
            marks.append("quarantined")
        if (completion := record.completion) is None:
            marks.append("failed")
            continue
        marks.append("succeeded")
        usages[""].append(completion.usage)
        if completion.shared or completion.reused:
            marks += ["shared:rows"] * completion.shared + ["reused"] * completion.reused
            usages["shared:"].append(completion.usage)
        if completion.confidence is not None:
            marks.append("confidence")
        if record.first:
            marks.append("escalated")
        for flag in completion.flags:
            marks.append(f"flag:{flag}")
        if completion.fingerprint:
            marks.append(f"fingerprint:{completion.fingerprint}")
    counts = Counter(marks)
    for prefix, its in usages.items():
        for name, tokens in zip(
            Usage.__struct_fields__, zip(*map(astuple, its), strict=True), strict=False
        ):
            counts[prefix + name] = sum(tokens)
    return counts


def count_stored(rows: Iterable[tuple[Row, StoredResult | None]]) -> Counter[str]:
    """What a parcel has in its batch's counters. A result counts until a retry has replaced it."""
    counts: Counter[str] = Counter()
    for row, record in rows:
        if record:
            counts.update(count([record]))
        elif row.earlier:
            counts.update({_set_aside(name): n for name, n in count([row.earlier]).items()})
    return counts


def _set_aside(counter: str) -> str:
    return f"redo:{counter}" if counter in ("succeeded", "failed") else counter


def count_retry(earlier: StoredResult, record: StoredResult) -> tuple[Counter[str], Counter[str]]:
    """What a result that replaces another adds to the batch's counters, and to the ledger."""
    counts, spent = count([record]), count([record])
    counts.subtract({_set_aside(name): n for name, n in count([earlier]).items()})
    kept = record.completion.kept if record.completion else Usage()
    spent.subtract(asdict(kept))
    if record.retry_error:  # it has only kept its answer
        spent = Counter({name: n for name, n in spent.items() if not name.startswith("shared:")})
    if earlier.completion:
        replaced = asdict(earlier.completion.usage - kept)
        counts.update({f"replaced:{name}": tokens for name, tokens in replaced.items()})
    return counts, spent


def usage_in(counters: Mapping[str, str | int], prefix: str = "") -> Usage:
    return Usage(*(int(counters.get(prefix + name, 0)) for name in Usage.__struct_fields__))


def with_prefix(counters: Mapping[str, str], kind: str) -> dict[str, int]:
    """The counters named `<kind>:<member>` that are above zero, by member."""
    return {
        name.removeprefix(f"{kind}:"): int(total)
        for name, total in sorted(counters.items())
        if name.startswith(f"{kind}:") and int(total)
    }


def bytes_in(row: Row) -> int:
    """What a row counts for in its owner's stored bytes."""
    size = len(row.body) + len(row.metadata) + len(row.exact) + len(row.custom_id) + len(row.file)
    return size + len(row.cache_key) + (row.cached.size if row.cached else 0)


def bytes_of(record: StoredResult | None) -> int:
    """What a result counts for in its owner's stored bytes."""
    if record and record.error:
        return len(record.error.message)
    return record.completion.size if record and record.completion else 0


def count_commit(
    results: Iterable[tuple[StoredResult, StoredResult | None]], spendings: Sequence[Spending] = ()
) -> dict[str, object]:
    """What records, each with any that it replaces, add up to for `lua/commit.lua`."""
    pairs = list(results)
    counts = count(record for record, earlier in pairs if not earlier)
    counts[GPU_TIME] = round(MICRO * sum([each.gpu_seconds for each in spendings]))
    counts[COST] = round(MICRO * sum([each.cost for each in spendings]))
    spent = counts.copy()
    for record, earlier in pairs:
        if earlier:
            its_counts, its_spent = count_retry(earlier, record)
            counts.update(its_counts)
            spent.update(its_spent)
    computed = (usage_in(spent) - usage_in(spent, "shared:")).computed_tokens
    added = sum([bytes_of(record) - bytes_of(earlier) for record, earlier in pairs])
    found = {"counts": counts, "spent": spent, "computed": computed, "bytes": added}
    speeds = [each.speed for each in spendings if each.speed]
    return found | ({"speed": json.encode(speeds[-1]).decode()} if speeds else {})


def spent_in(counters: Mapping[str, str | int]) -> dict[str, Any]:
    """The cost is None unless some of the time had a price."""
    seconds, cost = (int(counters.get(name, 0)) / MICRO for name in (GPU_TIME, COST))
    return {"gpu_seconds": seconds, "cost": cost or None}
