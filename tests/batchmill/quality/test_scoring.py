import importlib
import json
import random
import sys

import pandas
import polars
import pytest

from batchmill import InvalidInput, score
from tests.support.votes import ASKED, votes

LABELS = ["ant", "bee", "rare", "never"]


@pytest.fixture
def metrics(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, f"{sys.prefix}/scikit-learn"])
    return importlib.import_module("sklearn.metrics")


@pytest.fixture
def stats(metrics):
    return importlib.import_module("scipy.stats")


def table(seed, rows=500, right=0.7):
    golds, draw = random.Random(0).choices(LABELS, [50, 30, 3, 2], k=rows), random.Random(seed)
    answers = [
        g if g != "never" and draw.random() < right else draw.choice(["ant", "odd", None])
        for g in golds
    ]
    sure = [draw.random() if answer else None for answer in answers]
    ids = [f"r{n}" for n in range(rows)]
    return pandas.DataFrame(
        {"custom_id": ids, "label": golds, "answer": answers, "answer_confidence": sure}
    )


def saved(frame, form):
    writers = {
        "csv": lambda: frame.to_csv("t.csv", index=False),
        "excel.csv": lambda: frame.to_csv(
            "t.excel.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig"
        ),
        "parquet": lambda: frame.to_parquet("t.parquet"),
        "jsonl": lambda: frame.to_json("t.jsonl", orient="records", lines=True),
    }
    if form in writers:
        writers[form]()
        return f"t.{form}"
    return frame if form == "pandas" else polars.from_pandas(frame)


@pytest.mark.parametrize("form", ["pandas", "polars", "csv", "excel.csv", "parquet", "jsonl"])
def test_it_equals_scikit_learn_with_nulls_counted_as_wrong(form, metrics, stats):
    found = score(saved(frame := table(1), form), gold="label")
    gold, answer = frame.label, frame.answer.fillna("null")
    assert (found.rows, found.unanswered) == (500, frame.answer.isna().sum()) and found.unanswered
    assert found.accuracy.value == pytest.approx(metrics.accuracy_score(gold, answer))
    interval = stats.binomtest((gold == answer).sum(), 500).proportion_ci(method="wilson")
    assert (found.accuracy.low, found.accuracy.high) == pytest.approx(tuple(interval))
    names = [each.label for each in found.labels]
    assert names == [*LABELS[:2], *sorted(LABELS[2:], key=lambda n: -(gold == n).sum()), "odd"]
    precision, recall, _, rows = metrics.precision_recall_fscore_support(
        gold, answer, labels=names, zero_division=0
    )
    assert [x.precision or 0 for x in found.labels] == pytest.approx(precision)
    assert [x.recall or 0 for x in found.labels] == pytest.approx(recall)
    assert [x.rows for x in found.labels] == list(rows)
    matrix = metrics.confusion_matrix(gold, answer, labels=(names := [*names, "null"]))
    cells = {
        (a, b): matrix[i, j]
        for i, a in enumerate(names)
        for j, b in enumerate(names)
        if matrix[i, j]
    }
    assert {(x.gold, x.answer or "null"): x.rows for x in found.confusions} == cells
    assert len(found.coverage) > 15
    for each in found.coverage:
        kept = frame.answer_confidence.fillna(0) >= each.threshold
        assert each.share == pytest.approx(kept.mean())
        assert each.accuracy.value == pytest.approx(
            metrics.accuracy_score(gold[kept], answer[kept])
        )


@pytest.mark.parametrize(("right", "is_chance"), [(0.7, True), (0.5, False)])
def test_two_outputs_are_paired_by_id_and_tested(right, is_chance, stats):
    first, second = table(1), table(2, right=right)
    found = score(first, second[::-1], gold="label")
    a, b = (each.label == each.answer.fillna("") for each in (first, second))
    wins, losses = (a & ~b).sum(), (b & ~a).sum()
    assert (found.difference.only_first, found.difference.only_second) == (wins, losses)
    assert found.difference.p_value == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)
    assert found.difference.could_be_chance == is_chance == (found.difference.accuracy.low < 0)
    assert found.second == score(second, gold="label")
    assert (
        score(first, second).accuracy.value
        == (first.answer.fillna("a") == second.answer.fillna("b")).mean()
    )


@pytest.mark.parametrize(
    ("golds", "answers", "relabel"),
    [
        ([" Yes", "NO", None], ["yes", "no", "no"], None),
        (["cafe\N{COMBINING ACUTE ACCENT}", "tea", None], ["café", "tea", "tea"], None),
        ([1, 0, None], [True, False, False], None),
        (["TRUE", "FALSE", ""], [True, False, False], None),
        ([1, 2, None], ["1", "2", "1"], None),
        ([5, 1, None], ["good", "bad", "bad"], {5: "good", 1: "bad"}),
        (["Good", "bad", None], ["Y", "N", "N"], {"good": "y", "bad": "n"}),
    ],
)
def test_gold_is_read_as_people_type_it_and_a_row_without_is_counted_apart(golds, answers, relabel):
    frame = pandas.DataFrame({"My label": golds, "answer": answers})
    found = score(frame, gold="my_label", relabel=relabel)
    assert (found.accuracy.value, found.rows, found.unlabelled, len(found.labels)) == (1, 2, 1, 2)


@pytest.mark.parametrize(
    ("second", "options", "cause"),
    [
        (None, {}, "name the `gold` column"),
        (None, {"gold": "truth"}, "no column `truth`; the columns are 'custom_id', 'label'"),
        (None, {"gold": "custom_id"}, "no gold label is ever an answer"),
        (None, {"gold": "label", "field": "mood"}, "no row has the field `mood`"),
        (table(1).assign(answer_confidence=90), {}, "is '90', and not from 0 to 1"),
        (table(1)[1:], {"gold": "label"}, "only the first output has the row 'r0'"),
        (table(1).assign(label="x"), {"gold": "label"}, "in one output and 'x' in the other"),
    ],
)
def test_a_mistake_is_named(second, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        score(table(1), second, **options)


@pytest.mark.parametrize("gold", ["large", "answer"])
def test_a_batch_and_each_of_its_outputs_score_alike_with_failed_rows_counted(served, cli, gold):
    records = [each | {"answer": each["large"]} for each in votes(60)]
    records[0]["n"] = "long " * 3000
    batch = served.submit(records, **ASKED)
    found = score(batch.results(), gold=gold)
    assert (found.field, found.rows, found.unanswered) == ("answer", 60, 1)
    assert found.accuracy.value == sum(r["small"] == r["large"] for r in records[1:]) / 60
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        batch.write(name)
        again = score(name, gold=gold)
        assert (again.confusions, again.coverage) == (found.confusions, found.coverage)
    mapped = served.map(pandas.DataFrame(records), name="judge", **ASKED)
    assert score(mapped, gold=gold).coverage == found.coverage
    said = cli("score", "out.csv", "out.jsonl", "--gold", gold).stdout
    assert f"accuracy {found.accuracy.value:.1%}" in said and "could be chance (p = 1)" in said
    assert json.loads(cli("score", "out.csv", "--gold", gold, "--json").stdout)["unanswered"] == 1


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_answer_with_several_fields_needs_one_named(served, name):
    schema = {
        "type": "object",
        "properties": {"mood": {"type": "string"}, "n": {"type": "integer"}},
    }
    records = [{"said": json.dumps({"mood": m, "n": 1}), "gold": "glad"} for m in (0, "glad")]
    served.submit(records, prompt="{{ said }}", schema=schema).write(name)
    with pytest.raises(InvalidInput, match="among 'mood', 'n'"):
        score(name, gold="gold")
    assert score(name, gold="gold", field="mood").accuracy.value == 0.5


def test_letter_case_counts_only_between_two_choices():
    frame = pandas.DataFrame({"gold": ["a", "A", "a"], "answer": ["a", "a", "A"]})
    assert score(frame, gold="gold").accuracy.value == 1
    assert score(frame.assign(answer_confidence=1), gold="gold").accuracy.value == 1 / 3
    plain = pandas.DataFrame({"answer": [True, False], "answer_confidence": 1})
    assert score(plain, plain.assign(answer=["TRUE", "FALSE"])).accuracy.value == 1


def test_an_inputs_columns_are_not_taken_for_the_answer(served, cli, url):
    given = {"gold": "yes", "answer": "no", "crowd": "no", "crowd_confidence": 1, "content": "no"}
    frame = pandas.DataFrame([given])
    frame.to_csv("in.csv", index=False)
    for output in ("out.csv", "out.jsonl", "parts/"):
        cli("run", "in.csv", "--prompt", "{{ gold }}", "--url", url, "-o", output)
        assert score(output, gold="gold").accuracy.value == 1
    for name in (None, "judge"):
        mapped = served.map(frame, name=name, prompt="{{ gold }}")
        assert score(mapped, gold="gold").accuracy.value == 1
