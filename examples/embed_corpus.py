"""Embeds a Hugging Face dataset, and searches it: embed_corpus.py MODEL QUESTION

It uses the service at BATCHMILL_URL, or the one on this machine.
"""

import sys

import numpy
from datasets import Dataset

import batchmill

model, question = sys.argv[1:]
texts = [
    "A weir raises the river, so that water runs down the race to the wheel.",
    "The runner stone turns on the bed stone, and grinds the grain between them.",
    "Bake the loaf for forty minutes in a hot oven.",
]

with batchmill.Client() as client:
    corpus = client.map(Dataset.from_dict({"text": texts}), model=model, embed="{{ text }}")
    asked = client.generate({"url": "/v1/embeddings", "body": {"model": model, "input": question}})

scores = numpy.array(corpus["embedding"]) @ asked.embedding
print(corpus[int(scores.argmax())]["text"])
