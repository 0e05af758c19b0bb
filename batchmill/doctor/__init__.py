"""The checks of `doctor` that need no Ray or vLLM: the disks, the queue and the storage."""

from .disks import DiskUse, check_disks, temp_use
from .finding import Finding, failure_of, size_text
from .queue import check_queue
