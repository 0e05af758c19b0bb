"""Statuses and tables as text for people, or as JSON for programs."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

import msgspec
from msgspec.structs import astuple

from batchmill.client import LedgerEntry, Verification
from batchmill.follow import Status
from batchmill.protocol import Usage


class Figure(str):
    """A number that has been written out."""


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode(), flush=True)


def print_status(status: Status, as_json: bool) -> None:
    if as_json:
        print_json(status)
    else:
        print(f"batch    {status.id}\nstate    {status.state}")
        print(f"owner    {status.owner}, priority {status.priority}\n{summary(status)}")


def print_verification(found: Verification) -> None:
    unit, remedy = "rows", "`retry` reruns them"
    if found.of_program:
        unit, remedy = "calls and steps", "run the program again"
    lines = [
        ("batch", f"{found.id}, {found.rows:,} {unit}"),
        *(("damage", finding) for finding in found.findings),
        ("results", found.damaged_results and f"{found.damaged_results:,} are lost; {remedy}"),
        (
            unit.split()[0],
            found.damaged_rows and f"{found.damaged_rows:,} cannot run, or run again",
        ),
        ("warning", found.unchecked_rows and f"{found.unchecked_rows:,} rows have no checksum"),
        ("result", "damaged" if found.findings else "no damage was found"),
    ]
    print("\n".join(f"{name:<8} {text}" for name, text in lines if text))


def print_usage(entries: Sequence[LedgerEntry], groupings: Sequence[str]) -> None:
    header = [*groupings, "succeeded", "failed", "prompt", "cached", "completion", "reasoning"]
    rows = [
        [*(getattr(e, name) for name in groupings), e.succeeded, e.failed, *astuple(e.usage)]
        for e in entries
    ]
    if any(entry.shared_usage != Usage() for entry in entries):
        header += ["saved prompt", "saved completion"]
        for row, entry in zip(rows, entries, strict=True):
            row += [entry.shared_usage.prompt_tokens, entry.shared_usage.completion_tokens]
    for row, entry in zip(rows, entries, strict=True):
        row += [Figure(amount(entry.gpu_seconds)), Figure(money(entry.cost) if entry.cost else "")]
    header += ["GPU-seconds", "cost"]
    width = len(header) - (not any(entry.cost for entry in entries))
    print_table(header[:width], [row[:width] for row in rows])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right of their columns, and text to the left."""
    table = [header, *rows]
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else visible(cell) for cell in row] for row in table
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [">" if isinstance(cell, int | Figure) else "<" for cell in table[-1]]
    for row in cells:
        columns = zip(row, aligns, widths, strict=True)
        print("  ".join(f"{cell:{align}{width}}" for cell, align, width in columns).rstrip())


def visible(value: object, keep: str = "") -> str:
    """Control characters are spelled out, so that a cell, key or name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in str(value))


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def rate_text(status: Status) -> str:
    if not status.rows_per_second:
        return ""
    digits = 1 if status.rows_per_second >= 1 else 3
    left = status.seconds_left
    rate = f"{status.rows_per_second:,.{digits}f} {counted_as(status)}/s"
    return rate if left is None else f"{rate}, {timedelta(seconds=round(left))} left"


def summary(status: Status) -> str:
    lines = {
        **_counts(status),
        "tokens": _tokens(status.usage),
        "cache": reuse_text(status) if status.cache else "",
        "shared": _savings(status) if status.shared and not status.reused else "",
        "saved": _saved(status.shared_usage) if status.reused else "",
        "replaced": _tokens(status.replaced_usage) if status.replaced_usage != Usage() else "",
        "gpu": _spent(status) if status.gpu_seconds else "",
        "flags": ", ".join(f"{count:,} {flag}" for flag, count in status.flags.items()),
        "rate": rate_text(status),
        "waiting": status.waiting,
        "error": status.error,
        "warning": _mixed_fingerprints(status),
    }
    said = status.escalation.lines() if status.escalation else []
    named = [*lines.items(), *(("" if at else "cascade", line) for at, line in enumerate(said))]
    return "\n".join(f"{name:<8} {visible(text)}" for name, text in named if text)


def amount(number: float) -> str:
    """Three digits of a small number, and all the whole ones of a large."""
    decimals = 2 - math.floor(math.log10(number)) if number > 0 else 0
    return f"{number:,.{max(decimals, 0)}f}"


def money(cost: float) -> str:
    return amount(cost) if cost < 1 else f"{cost:,.2f}"


def _spent(status: Status) -> str:
    cost = f", which cost {money(status.cost)}" if status.cost else ""
    return f"{amount(status.gpu_seconds)} GPU-seconds{cost}"


def _counts(status: Status) -> dict[str, str]:
    stopped = "expired" if status.state == "expired" else "cancelled"
    others = {"failed": status.failed, stopped: status.cancelled, "pending": status.pending}
    if not (program := status.program):
        return {"rows": _outcomes(status.succeeded, status.total, others)}
    begun, to_begin = (
        program.begun - program.succeeded - program.failed,
        program.rows - program.begun,
    )
    left = (
        {stopped: begun + to_begin} if status.done else {"under way": begun, "not begun": to_begin}
    )
    return {
        "rows": _outcomes(program.succeeded, program.rows, {"failed": program.failed, **left}),
        "calls": _outcomes(status.succeeded - status.steps, status.total - status.steps, others),
        "steps": f"{status.steps:,} recorded" if status.steps else "",
    }


def _outcomes(succeeded: int, total: int, others: dict[str, int]) -> str:
    rest = "".join(f", {count:,} {name}" for name, count in others.items() if count > 0)
    return f"{succeeded:,} of {total:,} succeeded{rest}"


def counted_as(status: Status) -> str:
    """What `total` and its parts count."""
    return "calls and steps" if status.steps else _unit(status)


def _unit(status: Status) -> str:
    return "calls" if status.program else "rows"


def _tokens(usage: Usage) -> str:
    return (
        f"{usage.prompt_tokens:,} prompt ({usage.cached_tokens:,} cached), "
        f"{usage.completion_tokens:,} completion ({usage.reasoning_tokens:,} reasoning)"
    )


def _savings(status: Status) -> str:
    return f"{status.shared:,} {_unit(status)}, which saved {_saved(status.shared_usage)}"


def _saved(usage: Usage) -> str:
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    return f"{prompt:,} of the prompt tokens and {completion:,} of the completion tokens"


def reuse_text(status: Status) -> str:
    note = f"; {status.cache_note}" if status.cache_note else ""
    return f"{status.reused:,} of {status.total:,} {counted_as(status)} were known{note}"


def _mixed_fingerprints(status: Status) -> str:
    if len(status.fingerprints) < 2 + bool(status.escalation):
        return ""
    shares = ", ".join(f"{count:,} from {name}" for name, count in status.fingerprints.items())
    return f"the rows come from more than one model, engine or profile: {shares}"
