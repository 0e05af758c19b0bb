"""What a job will cost and how good its answers are. It knows only the public client."""

from .answers import answer_row
from .cascade import (
    DEFAULT_AGREE,
    check_escalation,
    check_labelled,
    check_served,
    is_escalated,
    next_step,
)
from .certificate import Certificate, certify, rounded, sample_size
from .estimating import Estimate, Estimator
from .ranges import Range
from .scoring import Score, Scoring, relabelling, score, with_second
