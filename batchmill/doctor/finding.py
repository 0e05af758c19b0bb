"""What one check found."""

from typing import Literal

from msgspec import Struct


class Finding(Struct, frozen=True):
    """`failed` is only for what is certain to fail, because it stops `run` and `serve`."""

    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    message: str
    remedy: str | None = None
    figures: dict[str, float] = {}  # the message's numbers, for programs

    def __str__(self) -> str:
        return f"{self.message}; {self.remedy}" if self.remedy else self.message


def failure_of(check: str, error: Exception, remedy: str) -> Finding:
    """An error's own advice follows its last semicolon. `remedy` is for one that has none."""
    cause, _, advice = str(error).rpartition("; ")
    return Finding(check, "failed", cause or advice, advice if cause else remedy)


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"
