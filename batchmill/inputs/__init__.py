"""Reading people's files and tables, and turning their records into rows."""

from . import cells, files
from .answer_columns import AnswerColumns, Kind, columns_in, labels_for
from .arrow_kinds import is_binary, is_list, is_text, nanoseconds_in
from .column_types import CATEGORIES, NOTES, InputTypes, forms_in, schema_from
from .files import COMPRESSED, WORKBOOKS, extension_of, file_from
from .frames import Frame, frame_of
from .listing import is_left_out
from .option_names import Interface
from .own_values import copied
from .program_records import Record, Recorder
from .read_options import check_program_options
from .reader import FIRST_LOOK, Reader, Source, Unfilled, UsedColumns, paths_in, values_in
from .schema import Schema, fields_in_overrides, type_in, with_schema
