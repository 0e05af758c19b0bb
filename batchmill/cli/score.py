"""`batchmill score`: an output's labels against gold ones, or against another output's."""

from typing import Annotated

import typer

from batchmill import quality
from batchmill.cli import options
from batchmill.cli.reports import Figure, print_json, print_table, visible
from batchmill.quality import Range, Score

SHOWN = 20  # labels, and confusions


def score(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="Of run or results.")],
    second: options.SecondOutput = None,
    gold: options.Gold = None,
    field: options.Field = None,
    relabel: options.Relabel = None,
    as_json: options.AsJson = False,
) -> None:
    """Show accuracy, each label's precision and recall, and what a confidence threshold buys."""
    if not (gold or second):
        raise typer.BadParameter("give --gold, or a second output to compare with")
    with options.as_usage("--relabel"):
        meanings = quality.relabelling(relabel or "")
    found = quality.score(output, second, gold=gold, field=field, relabel=meanings)
    if as_json:
        return print_json(found)
    _print(found, output, f"`{gold}`" if gold else str(second))
    if found.second and (difference := found.difference):
        print()
        _print(found.second, str(second), f"`{gold}`")
        gap = difference.accuracy
        verdict = "could be chance" if difference.could_be_chance else "is unlikely to be chance"
        print(
            f"\nThe first less the second: {100 * gap.value:+.1f} points ({100 * gap.low:+.1f} to "
            f"{100 * gap.high:+.1f}). Only the first has {difference.only_first:,} rows right, and "
            f"only the second {difference.only_second:,}.\nThe difference {verdict} "
            f"(p = {difference.p_value:.2g})."
        )


def _print(found: Score, name: str, reference: str) -> None:
    measure = "accuracy" if found.gold else "agreement"
    print(visible(f"{name}: `{found.field}` against {reference}"))
    print(f"{measure} {_with_range(found.accuracy)} on {found.rows:,} rows")
    if found.unanswered:
        print(f"{found.unanswered:,} of them have no answer, and count as wrong")
    if found.unlabelled:
        print(f"{found.unlabelled:,} more rows have no gold")
    if not found.gold:
        print("agreement with a model is not truth; give --gold to see which is right")
    labels = [(x.label, x.rows, _percent(x.precision), _percent(x.recall)) for x in found.labels]
    wrong = [
        (x.cell or "(none)", x.answer or "(none)", x.rows)
        for x in found.confusions
        if x.gold != x.answer
    ]
    kept = {x.rows: x for x in reversed(found.coverage)}  # a threshold that drops none is left out
    coverage = [
        (Figure(f"{x.threshold:g}"), x.rows, _percent(x.share), _with_range(x.accuracy))
        for x in reversed(kept.values())
    ]
    for header, rows in (
        (("label", "rows", "precision", "recall"), labels),
        (("gold" if found.gold else "second", "was answered", "rows"), wrong),
        (("confidence from", "rows", "coverage", measure), coverage),
    ):
        if rows:
            print()
            print_table(header, rows[:SHOWN])
        if len(rows) > SHOWN:
            print(f"and {len(rows) - SHOWN:,} more, which --json has")


def _percent(share: float | None) -> Figure:
    return Figure("" if share is None else f"{share:.1%}")


def _with_range(share: Range) -> str:
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})"
