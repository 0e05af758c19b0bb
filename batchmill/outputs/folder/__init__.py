"""An output that is a folder of Parquet parts, which a later run brings up to date."""

from .cutting import PartCutter, part_entry, part_lines
from .manifest import settings_of
from .output_folder import OutputFolder
from .shards import shards_of
from .storage import FolderStorage
