"""Records on which a small and a large model of the simulated engine differ."""

import random

from batchmill.config import ModelConfig
from tests.support.queue import MODEL, Rig

ASKED = {"prompt": "vote {{ sure }} {{ small }} {{ large }} {{ n }}", "choices": ["yes", "no"]}
LARGE = ModelConfig(MODEL, engine={"voter": 1}, gpu_hour=3600)


def votes(count, wrong=lambda sure: 1 - sure):
    draw, records = random.Random(0), []
    for n in range(count):
        sure, large = round(1 - draw.random() ** 3 / 2, 4), draw.choice(["yes", "no"])
        small = {"yes": "no", "no": "yes"}[large] if draw.random() < wrong(sure) else large
        records.append({"n": n, "sure": sure, "small": small, "large": large})
    return records


def larger_service(url):
    return Rig(url, {"large": "large"}, "other", models={"large": LARGE})
