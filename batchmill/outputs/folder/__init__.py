"""An output that is a folder of Parquet parts, which a later run brings up to date."""

from .array_task import ArrayTask
from .contents import unended_shards
from .cutting import PartCutter, part_entry, part_lines
from .joining import join_tasks
from .manifest import Settings, settings_of
from .output_folder import OutputFolder
from .shards import shards_of
from .storage import FolderStorage
