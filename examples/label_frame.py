"""Labels a pandas frame, and lists the labels to doubt: label_frame.py MODEL

It uses the service at BATCHMILL_URL, or the one on this machine.
"""

import sys
from pathlib import Path

import pandas

import batchmill

reviews = pandas.read_csv(Path(__file__).with_name("reviews.csv"), index_col="Review ID")

with batchmill.Client() as client:
    labelled = client.map(
        reviews,
        model=sys.argv[1],
        prompt="Classify: {{ review }}",
        choices=["positive", "negative", "neutral"],
    )

print(labelled.sort_values("answer_confidence")[["answer", "answer_confidence"]])
