"""Seeded requests. Each sets its own output length, so every contender writes the same tokens."""

import random
from typing import Any, NamedTuple

from tokenizers import Tokenizer

Request = dict[str, Any]

DOCUMENT_TOKENS = 500
QUESTIONS = (
    "What is this about?",
    "Who is it written for?",
    "What happens first?",
    "Which place matters most?",
    "What is its tone?",
    "Give it a title.",
)
_WORDS = """the a of and to in on by near after before mill river wheel grain stone bridge road
market winter summer morning farmer baker child horse cart boat flour bread water field town
carried turned watched mended sold bought crossed built found left old new slow heavy quiet"""


class Script(NamedTuple):
    turns: list[list[str]]  # what the user says in each conversation
    fields: dict[str, Any]  # of every request


def fields_for(output_tokens: int) -> dict[str, Any]:
    return {"max_tokens": output_tokens, "ignore_eos": True, "temperature": 0}


def request(text: str, output_tokens: int) -> Request:
    return {"messages": [{"role": "user", "content": text}], **fields_for(output_tokens)}


def prose(draw: random.Random, words: int) -> str:
    return " ".join(draw.choices(_WORDS.split(), k=words))


def documents(tokenizer: Tokenizer, count: int) -> list[Request]:
    """Each document with each question, in perfect order."""
    draw = random.Random(0)
    drafts = (tokenizer.encode(prose(draw, DOCUMENT_TOKENS)).ids for _ in range(count))
    texts = [tokenizer.decode(ids[:DOCUMENT_TOKENS]) for ids in drafts]
    return [request(f"{text}\n\n{question}", 8) for text in texts for question in QUESTIONS]


def shuffled(requests: list[Request]) -> list[Request]:
    return random.Random(0).sample(requests, len(requests))


def unique(count: int, median_tokens: int, max_output: int) -> list[Request]:
    """Prompts of 8 to 40 words, with log-normal output lengths."""
    draw = random.Random(0)
    return [
        request(
            prose(draw, draw.randint(8, 40)),
            min(1 + int(median_tokens * draw.lognormvariate(0, 1)), max_output),
        )
        for _ in range(count)
    ]


def long_answers(count: int) -> list[Request]:
    """Prompts of 50 words, and answers of about 180 tokens, with a tail of up to 1,500."""
    draw = random.Random(0)
    lengths = (min(1 + int(draw.lognormvariate(5.2, 0.8)), 1500) for _ in range(count))
    return [request(prose(draw, 50), length) for length in lengths]


def reasoning(count: int) -> list[Request]:
    """Prompts of 50 words, and answers of about 900 tokens, with a tail of up to 3,900."""
    draw = random.Random(0)
    lengths = (min(1 + int(draw.lognormvariate(6.8, 0.5)), 3900) for _ in range(count))
    return [request(prose(draw, 50), length) for length in lengths]


def conversations(count: int, length: float, seed: int) -> Script:
    """Six turns: a task of 600 words, 150 more in each later one, and answers of 60 tokens."""
    draw, words = random.Random(seed), [600] + [150] * 5
    turns = [[prose(draw, round(each * length)) for each in words] for _ in range(count)]
    return Script(turns, fields_for(round(60 * length)))


def labels(count: int, output_tokens: int, values: int | None = None) -> list[Request]:
    """A system prompt of 150 words, and then 40 that are a row's own, or one of so many values."""
    draw = random.Random(0)
    system = {"role": "system", "content": prose(draw, 150)}
    texts = [prose(draw, 40) for _ in range(values or count)]
    chosen = draw.choices(texts, k=count) if values else texts
    requests = [request(text, output_tokens) for text in chosen]
    return [each | {"messages": [system, *each["messages"]]} for each in requests]
