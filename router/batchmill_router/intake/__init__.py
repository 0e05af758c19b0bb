"""The API's heavy work: reading uploads into batches, and results into files. It has no HTTP."""

from . import result_files
from .background import Background
from .preflight import PreflightProcess, RenderedRow, error_of
from .reading import FEW_ROWS, MAX_CHILD_BYTES, rows_of
from .result_files import Format, ResultFile, files_of
from .validation import Validator
