"""The key=value directories in the paths of a Hive table."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import unquote, urlsplit

from fsspec import AbstractFileSystem

from dtrees_storage.sources.remote import has_protocol, map_requests

type HiveStrings = dict[str, str | None]  # Maps a key to its unescaped value.

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# Hive escapes "=" in keys and values, so a name such as "lr=0.1,depth=3" is not a partition.
_PARTITION_NAME = re.compile(r"[^=.][^=]*=[^=]*")
#: Limits the requests that `list_key_values` sends for each level of a table.
_MAX_LISTED_DIRECTORIES = 64


def parse_hive_values(path: str, base: str) -> HiveStrings:
    """Return the values of the key=value directories between `base` and the last "/" of `path`."""
    directories = path[len(base) :].split("/")[:-1] if path.startswith(f"{base}/") else []
    return _parse_names([name for name in directories if "=" in name])


def split_partition_path(directory: str) -> tuple[str, HiveStrings]:
    """Split `directory` into a table's root and the key=value directories that end the path.

    "/run=3/table/year=2024/day=5" has the root "/run=3/table", and the keys "year" and "day".
    """
    names = directory.split("/")
    n_root_names = len(names)
    while n_root_names and _PARTITION_NAME.fullmatch(names[n_root_names - 1]):
        n_root_names -= 1
    return "/".join(names[:n_root_names]), _parse_names(names[n_root_names:])


def get_url_directory(url: str) -> str:
    """Return the directory of an HTTP URL's path, without the URL's own percent-encoding."""
    return unquote(urlsplit(url).path.rpartition("/")[0])


def list_key_values(
    filesystem: AbstractFileSystem, root: str, keys: Sequence[str]
) -> dict[str, set[str | None]]:
    """Return the values in the table at `root`, whose levels of directories have the `keys`."""

    def list_directory(directory: str) -> list[str]:
        with contextlib.suppress(OSError):  # Credentials may be limited to one partition.
            return [path.rstrip("/") for path in filesystem.ls(directory or "/", detail=False)]
        return []

    values_by_key = defaultdict[str, set[str | None]](set)
    directories = [] if has_protocol(filesystem, "http") else [root]
    for key in keys:
        listings = map_requests(list_directory, directories[:_MAX_LISTED_DIRECTORIES], filesystem)
        directories = []
        for path in sorted(path for listing in listings for path in listing):
            name = path.rpartition("/")[2]
            if _PARTITION_NAME.fullmatch(name) and key in (values := _parse_names([name])):
                values_by_key[key].add(values[key])
                directories.append(path)
    return values_by_key


def _parse_names(names: Sequence[str]) -> HiveStrings:
    pairs = (name.split("=", 1) for name in names)
    return {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, text in pairs}
