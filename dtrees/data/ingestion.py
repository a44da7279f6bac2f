"""The module paths that a `Dataset` pickled by dtrees 0.1 refers to.

Only `pickle` imports this module. It is the first module that such a pickle refers to, so it
registers the other old module paths in `sys.modules`. The pickled attribute names of the classes in
`_MOVED_CLASSES` must not change.
"""

import sys
from types import ModuleType

from dtrees.data.ingest import Dataset
from dtrees_storage.dataset.block_reader import BlockFiles, DatasetBlock
from dtrees_storage.dataset.manifest import ColumnLayout
from dtrees_storage.dataset.row_filters import RowFilter
from dtrees_storage.dataset.transaction import Snapshot

__all__ = ["Dataset"]

_MOVED_CLASSES: dict[str, dict[str, type]] = {
    "dtrees_storage.dataset.block": {"Block": DatasetBlock},
    "dtrees_storage.dataset.block_files": {"BlockFiles": BlockFiles},
    "dtrees_storage.dataset.layout": {"Layout": ColumnLayout},
    "dtrees_storage.dataset.snapshot": {"Snapshot": Snapshot},
    "dtrees_storage.dataset.splitting": {"RowFilter": RowFilter},
}

for _module_name, _classes in _MOVED_CLASSES.items():
    vars(sys.modules.setdefault(_module_name, ModuleType(_module_name))).update(_classes)
