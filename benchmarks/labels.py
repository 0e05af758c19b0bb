"""How often a model is right with no options, beside the same job with the form hidden.

python -m benchmarks.labels REVIEWS --model MODEL

Each line of REVIEWS is a sentence, a tab, and 1 for positive or 0 for negative.
"""

import argparse
from pathlib import Path
from typing import Any

import pyarrow

import batchmill

PROMPT = "Classify: {{ review }}"
CHOICES = {"choices": ["positive", "negative"]}
HIDDEN: dict[str, Any] = {"show_schema": False, "overrides": {"temperature": 1}}


def described(name: str, **field: Any) -> dict[str, Any]:
    return {"schema": {"type": "object", "properties": {name: field}, "required": [name]}}


UNHAPPY = "True if the customer is unhappy and someone should contact them."
# The options, the column of the answer, and its value for a positive review.
TASKS: dict[str, tuple[dict[str, Any], str, object]] = {
    "choices": (CHOICES, "answer", "positive"),
    "follow_up": (described("follow_up", type="boolean", description=UNHAPPY), "follow_up", False),
    "queue": (
        described("queue", enum=["A", "B"], description="A for praise, B for a complaint."),
        "queue",
        "A",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.labels", description=__doc__)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    given = parser.parse_args()
    lines = given.reviews.read_text().split("\n")[: given.rows]
    texts, golds = zip(*(line.rsplit("\t", 1) for line in lines if line), strict=True)
    table = pyarrow.table({"review": texts})
    print("| Answer | Form | Right | Prompt tokens a row | Of those, not cached |")
    print("|---|---|---|---|---|")
    with batchmill.local(given.model) as client:
        for task in given.tasks:
            options, column, positive = TASKS[task]
            for form, more in (("hidden, sampled", HIDDEN), ("default", {})):
                # An owner has a prefix cache of its own, so each job starts cold.
                found = client.map(table, prompt=PROMPT, owner=task + form, **options, **more)
                answers = zip(found[column].to_pylist(), golds, strict=True)
                right = sum(
                    a is not None and (a == positive) == (gold == "1") for a, gold in answers
                )
                read, cached = (sum(found[f"{n}_tokens"].to_pylist()) for n in ("prompt", "cached"))
                figures = f"{right / len(table):.1%} | {read / len(table):.1f}"
                print(
                    f"| {task} | {form} | {figures} | {(read - cached) / len(table):.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
