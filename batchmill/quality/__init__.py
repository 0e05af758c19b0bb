"""What a job will cost and how good its answers are. It knows only the public client."""

from .certificate import Certificate, certify, sample_size
