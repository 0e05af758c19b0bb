"""What results add to a batch's counters, and how the totals are read back."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec.structs import asdict

from batchmill.protocol import Row, StoredResult, Usage


def counts_of(record: StoredResult) -> dict[str, int]:
    completion = record.completion
    error = record.error or record.retry_error
    counts = {"quarantined": 1} if error and error.code == "engine_killer" else {}
    if completion is None:
        return counts | {"failed": 1}
    counts |= asdict(completion.usage)
    counts["succeeded"] = 1
    if completion.shared:
        counts["shared:rows"] = 1
    if completion.reused:
        counts["reused"] = 1
    if completion.shared or completion.reused:
        counts |= {f"shared:{name}": tokens for name, tokens in asdict(completion.usage).items()}
    if completion.confidence is not None:
        counts["confidence"] = 1
    for flag in completion.flags:
        counts[f"flag:{flag}"] = 1
    if completion.fingerprint:
        counts[f"fingerprint:{completion.fingerprint}"] = 1
    return counts


def count(records: Iterable[StoredResult]) -> Counter[str]:
    counts: dict[str, int] = {}
    for record in records:
        for name, added in counts_of(record).items():
            counts[name] = counts.get(name, 0) + added
    return Counter(counts)


def count_stored(rows: Iterable[tuple[Row, StoredResult | None]]) -> Counter[str]:
    """What a parcel has in its batch's counters. A result counts until a retry has replaced it."""
    counts: Counter[str] = Counter()
    for row, record in rows:
        if record:
            counts.update(counts_of(record))
        elif row.earlier:
            counts.update({_set_aside(name): n for name, n in counts_of(row.earlier).items()})
    return counts


def _set_aside(counter: str) -> str:
    return f"redo:{counter}" if counter in ("succeeded", "failed") else counter


def count_retry(earlier: StoredResult, record: StoredResult) -> tuple[Counter[str], Counter[str]]:
    """What a result that replaces another adds to the batch's counters, and to the ledger."""
    counts, spent = count([record]), count([record])
    counts.subtract({_set_aside(name): n for name, n in counts_of(earlier).items()})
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


def count_commit(results: Iterable[tuple[StoredResult, StoredResult | None]]) -> dict[str, object]:
    """What records, each with any that it replaces, add up to for `lua/commit.lua`."""
    pairs = list(results)
    counts = count(record for record, earlier in pairs if not earlier)
    spent = counts.copy()
    for record, earlier in pairs:
        if earlier:
            its_counts, its_spent = count_retry(earlier, record)
            counts.update(its_counts)
            spent.update(its_spent)
    run = usage_in(spent) - usage_in(spent, "shared:")
    computed = run.prompt_tokens - run.cached_tokens + run.completion_tokens
    added = sum([bytes_of(record) - bytes_of(earlier) for record, earlier in pairs])
    return {"counts": counts, "spent": spent, "computed": computed, "bytes": added}
