"""What results add to a batch's counters, and how the totals are read back."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import asdict

from batchmill.records import Record, Usage


def count(records: Iterable[Record]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for record in records:
        completion = record.completion
        if completion is None:
            counts["failed"] += 1
            continue
        counts["succeeded"] += 1
        counts.update(asdict(completion.usage))
        counts.update(f"flag:{flag}" for flag in completion.flags)
        if completion.fingerprint:
            counts[f"fingerprint:{completion.fingerprint}"] += 1
    return counts


def usage_in(counters: Mapping[str, str | int]) -> Usage:
    return Usage(*(int(counters.get(name, 0)) for name in Usage.__struct_fields__))


def family(counters: Mapping[str, str], kind: str) -> dict[str, int]:
    """The counters named `<kind>:<member>` that are above zero, by member."""
    return {
        name.removeprefix(f"{kind}:"): int(total)
        for name, total in sorted(counters.items())
        if name.startswith(f"{kind}:") and int(total)
    }
