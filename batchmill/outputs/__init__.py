"""Writing results as JSON lines or as a table."""

from .arrow import arrow_table
from .files import STANDARD_OUTPUT, ResultWriter, check_writable, is_stream, is_table
from .lines import packed_lines
from .table import TableBuilder, names_beside
