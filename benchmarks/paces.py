"""How long a GPU takes for a step, by a simple model."""

from typing import NamedTuple


class Pace(NamedTuple):
    """Seconds. A step costs the larger of the first two, plus the third."""

    weights: float  # to read the weights once
    per_token: float  # of arithmetic, for each token computed
    per_context_token: float  # to read the KV cache, for each token in a sequence's context


# An H100 that reads 2.7 TB/s and sustains 600 TFLOP/s (400 on a small model), in bfloat16.
PACES = {
    "h100-8b": Pace(6.0e-3, 27e-6, 55e-9),
    "h100-0.6b": Pace(1.5e-3, 3e-6, 42e-9),
}
