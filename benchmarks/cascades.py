"""Replays an escalation on stored answers, beside the `bargain` package.

python -m benchmarks.cascades [SMALL.parquet LARGE.parquet]

The two outputs, of one job with `--choices` on two models, add a set of real answers.
"""

import argparse
import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet

from batchmill.quality import DEFAULT_AGREE, certify, rounded, sample_size
from benchmarks.contenders import separate_peer


class Answers(NamedTuple):
    small: Any  # each label is a number
    large: Any
    confidence: Any


def made_up(
    rows: int, doubt: float, wrong: Callable[[Any, Any], Any], rare: float = 0.5
) -> Answers:
    """`wrong` takes the small model's doubts and the large one's labels, and gives chances."""
    draw = np.random.default_rng(0)
    doubts, large = draw.random(rows) ** (0.5 / doubt - 1) / 2, 1 * (draw.random(rows) < rare)
    return Answers(large ^ (draw.random(rows) < wrong(doubts, large)), large, 1 - doubts)


def in_order(answers: Answers) -> Answers:
    order = np.lexsort((answers.confidence, answers.small == answers.large))
    return Answers(*(column[order] for column in answers))


SETS: dict[str, Callable[[int], Answers]] = {
    "Calibrated, 3% wrong": lambda n: made_up(n, 0.03, lambda d, _: d),
    "Calibrated, 12% wrong": lambda n: made_up(n, 0.12, lambda d, _: d),
    "Calibrated, 25% wrong": lambda n: made_up(n, 0.25, lambda d, _: d),
    "Far too sure": lambda n: made_up(n, 0.01, lambda d, _: 0.04 + d**0.1 / 2),
    "Far too doubtful": lambda n: made_up(n, 0.25, lambda d, _: d * d),
    "Surest where wrong": lambda n: made_up(n, 0.25, lambda d, _: (0.5 - d) / 2),
    "Misses a rare label": lambda n: made_up(n, 0.03, lambda d, y: d + 0.9 * y, rare=0.04),
    "Sorted, wrong rows first": lambda n: in_order(made_up(n, 0.12, lambda d, _: d)),
}


def resampled(small: str, large: str, rows: int) -> Answers:
    first, second = (pyarrow.parquet.read_table(path).to_pydict() for path in (small, large))
    labels = np.unique([first["answer"], second["answer"]], return_inverse=True)[1].reshape(2, -1)
    places = np.random.default_rng(0).integers(labels.shape[1], size=rows)
    return Answers(
        labels[0, places], labels[1, places], np.array(first["answer_confidence"])[places]
    )


def replays(answers: Answers, count: int) -> list[tuple[int, float]]:
    """The rows escalated and the agreement, with each seed for the rows' lots."""
    rows, sure, agrees = len(answers.small), answers.confidence, answers.small == answers.large
    size, found = sample_size(Counter(map(rounded, sure.tolist())), DEFAULT_AGREE), []
    for draw in map(np.random.default_rng, range(count)):
        sample, ties = draw.choice(rows, size, replace=False), draw.random(rows)
        ranks = zip(sure[sample].tolist(), ties[sample].tolist(), strict=True)
        cut = certify(rows, zip(ranks, agrees[sample].tolist(), strict=True), DEFAULT_AGREE).cut
        threshold, tie = cut or (-1, 0)
        escalated = (sure < threshold) | ((sure == threshold) & (ties <= tie))
        escalated[sample] = True
        found.append((int(escalated.sum()), float(np.mean(agrees | escalated))))
    return found


def bargain(answers: Answers, count: int) -> list[tuple[int, float]]:
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, **answers._asdict())
        command = [*separate_peer("bargain"), file.name, str(DEFAULT_AGREE), str(count)]
        return list(map(json.loads, subprocess.check_output(command).splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cascades", description=__doc__)
    parser.add_argument("outputs", nargs="*")
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--replays", type=int, default=1000)
    parser.add_argument("--peer-replays", type=int, default=30)
    given, sets = parser.parse_args(), dict(SETS)
    if given.outputs:
        sets["Real answers"] = lambda rows: resampled(given.outputs[0], given.outputs[1], rows)
    print("| Answers | Rows | Agree at first | Escalated | Short | By BARGAIN | Short |")
    print("|---" * 7 + "|")
    for name, make in sets.items():
        for answers in map(make, given.rows):
            cells = [name, f"{(rows := len(answers.small)):,}"]
            cells.append(f"{np.mean(answers.small == answers.large):.1%}")
            for found in (replays(answers, given.replays), bargain(answers, given.peer_replays)):
                escalated, agreements = np.array(found).T
                short = np.sum(agreements < DEFAULT_AGREE - 1e-9)
                cells += [f"{escalated.mean() / rows:.1%}", f"{short} of {len(found):,}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
