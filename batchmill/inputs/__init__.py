"""Reading people's files, and turning their records into rows."""

from . import cells, files
from .files import COMPRESSED, WORKBOOKS, extension_of, files_of
from .reader import Reader, Source, Unfilled
from .schema import Schema, fields_in, labels_for, with_schema
