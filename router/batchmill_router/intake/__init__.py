"""The API's heavy work: reading uploads into batches, and results into files. It has no HTTP."""

from . import result_files, tokens
from .background import Background
from .exporting import Format
from .model_tasks import tasks_of
from .preflight import PreflightProcess, RenderedRow, error_of
from .reading import Reading, Sample, read
from .result_files import ResultFile, files_of
from .validation import Validator
