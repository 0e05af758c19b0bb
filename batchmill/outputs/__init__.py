"""Writing results as JSON lines, as a table or for the console, and reading them back."""

from .arrow import arrow_table
from .chosen import checking_columns, form_for
from .delimited import unguarded
from .files import (
    STANDARD_OUTPUT,
    ResultWriter,
    check_writable,
    file_or_folder,
    is_folder,
    is_stream,
    is_table,
    output_path,
)
from .folder import (
    ArrayTask,
    FolderStorage,
    OutputFolder,
    PartCutter,
    Settings,
    join_tasks,
    part_entry,
    part_lines,
    settings_of,
    shards_of,
    unended_shards,
)
from .lines import TableForm, packed_lines
from .program_lines import GivenRow, LinePacker, program_form
from .reading import records_in, records_of
from .row_objects import brief_row, usage_object, whole_row
from .table import TableBuilder, names_beside
