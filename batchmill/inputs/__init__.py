"""Reading people's files and tables, and turning their records into rows."""

from . import cells, files
from .answer_columns import AnswerColumns, Kind, columns_in, labels_for
from .files import COMPRESSED, WORKBOOKS, extension_of, files_of
from .frames import frame_of
from .reader import AS_RECORDS, Reader, Source, Unfilled, UsedColumns, values_in
from .schema import Schema, type_in, with_schema
