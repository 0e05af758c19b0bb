"""Writing results as JSON lines or as a table."""

from .files import STANDARD_OUTPUT, ResultWriter, check_writable, is_stream, is_table
