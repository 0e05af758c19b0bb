"""How an output's labels compare with gold ones, and with another output's."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from msgspec import Struct, json
from msgspec.structs import replace

from batchmill.inputs import cells
from batchmill.protocol import InvalidInput, StoredResult, label_of
from batchmill.quality.answers import Answer, AnswerRow, answer_rows, paired
from batchmill.quality.certificate import RISK, log_choose
from batchmill.quality.ranges import Range, Z, wilson

THRESHOLDS = (0, *(step / 20 for step in range(6, 20)), 0.98, 0.99, 0.995, 0.999)
MAX_PAIRS = 100_000  # of a gold label and an answer
_NOTHING_TO_COMPARE = "name the `gold` column, or give a second output to compare with"
_BOOLEANS = {"1": "true", "0": "false"}


class LabelScore(Struct, frozen=True):
    label: str
    rows: int  # whose gold it is
    precision: float | None  # None if no row was given it
    recall: float | None


class Confusion(Struct, frozen=True):
    gold: str
    answer: str | None
    rows: int
    cell: str  # the gold before any `relabel`


class Coverage(Struct, frozen=True):
    """The rows whose confidence is at least the threshold."""

    threshold: float
    rows: int
    share: float
    accuracy: Range


class Difference(Struct, frozen=True):
    only_first: int  # rows that only this output has right
    only_second: int
    accuracy: Range  # the first's less the second's
    p_value: float  # by McNemar's exact test
    could_be_chance: bool


class Score(Struct, frozen=True):
    """A row with no answer counts as wrong. One with no gold counts only in `unlabelled`."""

    field: str
    gold: str | None  # with None, the second output's answers stand in for it
    column: str | None  # that was compared with, as the first row spells it
    rows: int
    unanswered: int
    unlabelled: int
    accuracy: Range
    labels: list[LabelScore]
    confusions: list[Confusion]  # the commonest first, those that are right included
    coverage: list[Coverage]  # empty without confidences
    second: "Score | None" = None
    difference: Difference | None = None


class _Picker:
    """Finds one output's field and gold in its rows, of which the first may have failed."""

    def __init__(self, gold: str | None, field: str | None) -> None:
        self.gold, self.field = gold, field
        self.column: str | None = None  # the gold's
        self._has_field = self._has_answers = False
        self._columns: list[str] = []  # these two are for messages
        self._fields: list[str] = []

    def pick(self, row: AnswerRow) -> tuple[str | None, Answer]:
        if self.field is None and (fields := row.fields(self.gold)):
            if len(fields) > 1:
                raise InvalidInput(f"name the `field` to score, among {cells.listed(fields)}")
            (self.field,) = fields
        answer = row.answer(self.field, self.gold) if self.field else None
        if not (self._has_field or self._has_answers):
            self._has_answers = bool(fields := row.fields(self.gold))
            self._fields = fields if row.result else list(row.cells)
        self._has_field |= answer is not None
        return self.gold_of(row), answer or ("", None)

    def gold_of(self, row: AnswerRow) -> str | None:
        self._columns = self._columns or list(row.cells)
        column = row.column(self.gold) if self.gold else None
        self.column = self.column or column
        return None if column is None else row.label(column)

    def check_gold(self) -> None:
        if self.gold and self.column is None:
            raise InvalidInput(
                cells.no_column(self.gold, self._columns).removesuffix("; the columns are ")
            )

    def found_field(self) -> str:
        if self.field and self._has_field:
            return self.field
        advice = f"; name a `field` among {cells.listed(self._fields)}" if self._fields else ""
        named = f"the field `{self.field}`" if self.field else "an answer"
        raise InvalidInput(f"no row has {named}{advice}")


class Scoring:
    """Counts rows as they come. It takes the options of `score`.

    `against` is a column that holds the second output's answers.
    """

    def __init__(
        self,
        gold: str | None,
        field: str | None,
        relabel: Mapping[Any, Any] | None = None,
        against: str | None = None,
    ) -> None:
        if not isinstance(relabel, Mapping | None):
            raise InvalidInput('`relabel` is a mapping, such as {1: "positive", 0: "negative"}')
        self._first, self._second = _Picker(gold, field), _Picker(against or gold, field)
        self._relabel = {
            label_of(a).casefold(): label_of(b) for a, b in cells.plain(relabel or {}).items()
        }
        self._gold, self._against, self._has_second = gold, against, False
        self._counts: Counter[tuple[str, str, int, str, int]] = Counter()

    def of_second(self, row: AnswerRow) -> tuple[str, Any]:
        """The id of a row of the second output, and what `add` takes of it."""
        return row.id, self._second.pick(row)

    def add(self, row: AnswerRow, second: Any = None) -> None:
        gold, (label, confidence) = self._first.pick(row)
        if self._against:
            second = None, (self._second.gold_of(row) or "", None)
        self._has_second |= second is not None
        its_gold, (other, its_confidence) = second or (None, ("", None))
        if gold and its_gold and gold.casefold() != its_gold.casefold():
            raise InvalidInput(
                f"the row {row.id!r} has the gold {gold!r} in one output and {its_gold!r} in the "
                "other; compare two of one input"
            )
        gold = (gold or "") if self._gold else other
        self._counts[gold, label, _level(confidence), other, _level(its_confidence)] += 1
        if len(self._counts) > MAX_PAIRS:
            raise InvalidInput("the answers have too many different values to be labels")

    def score(self) -> Score:
        if not (self._gold or self._has_second):
            raise InvalidInput(_NOTHING_TO_COMPARE)
        field = self._first.found_field()
        self._first.check_gold()
        if self._against:
            self._second.check_gold()
        other_field = (self._against or self._second.found_field()) if self._has_second else ""
        self._fold()
        first = self._score(field, meant := self._meanings(), 1)
        if not (self._has_second and self._gold):
            return first
        wins: Counter[tuple[bool, bool]] = Counter()
        for (gold, label, _, other, _), rows in self._counts.items():
            wins[label == meant[gold], other == meant[gold]] += rows if gold else 0
        difference = _difference(wins[True, False], wins[False, True], first.rows)
        return replace(first, second=self._score(other_field, meant, 3), difference=difference)

    def _fold(self) -> None:
        """Labels that differ only in letter case get one spelling, unless they are two choices."""
        counts, spelled = self._counts, dict[str, str]()
        apart: set[str] = set()
        for at in (1, 3):
            choices = {str(key[at]) for key in counts if key[at + 1] != -1}
            apart |= {name for name, n in Counter(map(str.casefold, choices)).items() if n > 1}

        def spelling(label: str) -> str:
            return (
                label if label.casefold() in apart else spelled.setdefault(label.casefold(), label)
            )

        for key, _ in counts.most_common():
            spelling(key[1])
        self._counts = Counter()
        for (gold, label, level, other, its_level), rows in counts.items():
            self._counts[spelling(gold), spelling(label), level, spelling(other), its_level] += rows

    def _meanings(self) -> dict[str, str]:
        """The answer that each gold value stands for."""
        golds = {key[0] for key in self._counts}
        if not self._gold:
            return {gold: gold for gold in golds}
        answers = sorted({label for key in self._counts for label in (key[1], key[3])} - {""})
        spelled = {label.casefold(): label for label in answers}
        relabel = {n: spelled[b] for n, b in _BOOLEANS.items() if b in spelled and n not in spelled}
        relabel |= {
            cell: spelled.get(label.casefold(), label) for cell, label in self._relabel.items()
        }
        meant = {gold: relabel.get(gold.casefold(), gold) if gold else "" for gold in golds}
        if golds == {""}:
            raise InvalidInput(f"the column `{self._gold}` is empty in every row")
        if answers and set(meant.values()).isdisjoint(answers):
            example = f"{max(golds)}={answers[-1]}"
            raise InvalidInput(
                f"no gold label is ever an answer: `{self._gold}` has "
                f"{cells.listed(sorted(golds - {''})[:5])}, and the answers are "
                f"{cells.listed(answers[:5])}; say which is which with `relabel`, as in {example}"
            )
        return meant

    def _score(self, field: str, meant: dict[str, str], at: int) -> Score:
        """`at` is the place of an output's answer in the keys of the counts."""
        pairs: Counter[tuple[str, str]] = Counter()
        golds, given, right = Counter[str](), Counter[str](), Counter[str]()
        by_level, right_by_level, unlabelled = Counter[int](), Counter[int](), 0
        for key, count in self._counts.items():
            cell, label, level = key[0], str(key[at]), int(key[at + 1])
            if self._gold and not cell:
                unlabelled += count
                continue
            hits = count * (label == meant[cell] != "")
            pairs[cell, label] += count
            golds[meant[cell]] += count
            given[label] += count
            right[label] += hits
            by_level[level] += count
            right_by_level[level] += hits
        rows, coverage = pairs.total(), []
        for level, threshold in enumerate(THRESHOLDS if max(by_level) >= 0 else ()):
            levels = range(level or -1, len(THRESHOLDS))
            if kept := sum(by_level[each] for each in levels):
                accuracy = wilson(sum(right_by_level[each] for each in levels) / kept, kept)
                coverage.append(Coverage(threshold, kept, kept / rows, accuracy))
        labels = [
            LabelScore(n, golds[n], _share(right[n], given[n]), _share(right[n], golds[n]))
            for n in sorted({*golds, *given} - {""}, key=lambda n: (-golds[n], n))
        ]
        confusions = [
            Confusion(meant[cell], label or None, count, cell)
            for (cell, label), count in sorted(pairs.items(), key=lambda its: (-its[1], its[0]))
        ]
        column = (self._first if self._gold else self._second).column
        counts, accuracy = (rows, given[""], unlabelled), wilson(right.total() / rows, rows)
        return Score(field, self._gold, column, *counts, accuracy, labels, confusions, coverage)


def score(
    output: Any,
    second: Any = None,
    *,
    gold: str | None = None,
    field: str | None = None,
    relabel: Mapping[Any, Any] | None = None,
) -> Score:
    """Compare an output's answers with its `gold` column, with a `second` output's, or both.

    An output is a file's path, a table from `map`, or a batch's `results()`. Name the `field` of
    the answer if it has several. `relabel` turns gold values into labels, as {1: "positive"} does.
    """
    if gold is None and second is None:
        raise InvalidInput(_NOTHING_TO_COMPARE)
    scoring, rows = Scoring(gold, field, relabel), answer_rows(output)
    if second is None:
        for row in rows:
            scoring.add(row)
    else:
        theirs = map(scoring.of_second, answer_rows(second))
        for row, its in paired(((row.id, row) for row in rows), theirs):
            scoring.add(row, its)
    return scoring.score()


def with_second(
    records: Iterable[StoredResult], second: Any, column: str, gold: str | None, field: str | None
) -> Iterator[StoredResult]:
    """An output's records, with the answers of a second one as a further column."""
    theirs = map(Scoring(gold, field).of_second, answer_rows(second))
    for record, (_, (label, _)) in paired(((each.custom_id, each) for each in records), theirs):
        own = json.decode(record.metadata)
        more = (own if isinstance(own, dict) else {"metadata": own}) | {column: label}
        yield replace(record, metadata=json.encode(more))


def relabelling(text: str) -> dict[str, str]:
    """From the form that is typed."""
    pairs = [each.partition("=") for each in text.split(",") if each.strip()]
    if not all(cell.strip() and label.strip() for cell, _, label in pairs):
        raise InvalidInput("`relabel` is a list such as 1=positive,0=negative")
    return {cell.strip(): label.strip() for cell, _, label in pairs}


def _level(confidence: float | None) -> int:
    return -1 if confidence is None else bisect_right(THRESHOLDS, confidence) - 1


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _difference(only_first: int, only_second: int, rows: int) -> Difference:
    differing = only_first + only_second
    ways = (log_choose(differing, count) for count in range(min(only_first, only_second) + 1))
    p_value = min(2 * sum(math.exp(each - differing * math.log(2)) for each in ways), 1.0)
    # Agresti and Min's interval adds half a row to each of the four outcomes.
    gap, padded = only_first - only_second, rows + 2
    error = Z * math.sqrt(differing + 1 - gap * gap / padded) / padded
    accuracy = Range(gap / rows, max(gap / padded - error, -1), min(gap / padded + error, 1))
    return Difference(only_first, only_second, accuracy, p_value, p_value >= RISK)
