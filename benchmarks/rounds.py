"""Running contenders in alternation, and reporting medians and spread."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Figures = dict[str, float]
Results = dict[str, list[Figures]]  # each contender's figures, round by round


class Target(NamedTuple):
    """A line of the table that ends a run."""

    what: str
    measured: list[float]  # in each round
    goal: str


def print_targets(targets: Sequence[Target]) -> None:
    print("\n### Targets\n\n| Work | Measured | Target |\n|---|---|---|")
    for target in targets:
        print(f"| {target.what} | {spread(target.measured)} | {target.goal} |")


def alternate(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> Results:
    """Each round starts with another contender, so that none always has the warmest machine."""
    names = list(contenders)
    results: Results = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(figures := contenders[name]())
            shown = ", ".join(f"{what}: {_number(value)}" for what, value in figures.items())
            print(f"round {number + 1}, {name}: {shown}", file=sys.stderr, flush=True)
    return results


def print_table(title: str, results: Results) -> None:
    columns = list(dict.fromkeys(what for rounds in results.values() for what in rounds[0]))
    print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, rounds in results.items():
        cells = [spread([r[what] for r in rounds]) if what in rounds[0] else "" for what in columns]
        print(f"| {name} | {' | '.join(cells)} |")
    print(flush=True)


def ratios(results: Results, what: str, ours: str, theirs: str) -> list[float]:
    """They are taken within each round."""
    return [a[what] / b[what] for a, b in zip(results[ours], results[theirs], strict=True)]


def print_ratio(results: Results, what: str, ours: str, theirs: str, target: str = "") -> None:
    found, aim = ratios(results, what, ours, theirs), f"; target {target}" if target else ""
    print(f"- {what}, {ours} / {theirs}: {spread(found)}{aim}", flush=True)


def spread(values: Sequence[float]) -> str:
    middle, least, most = map(_number, (statistics.median(values), min(values), max(values)))
    return middle if least == most else f"{middle} ({least} to {most})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
