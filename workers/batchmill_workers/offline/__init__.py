"""What `check` and `parse` do, with a model's files and no engine."""

from .check import BadRow, CheckReport, InputCheck, Preflight, quick_check
from .parse import finish_line
from .reparse import Reparser
