"""Writing of predictions as a directory of Parquet parts, by the tasks that compute them.

Each attempt of a task stages its part as a hidden file with a unique name. When all have finished,
the caller renames the parts of the attempts that returned. Object stores cannot rename a directory,
so while the directory contains no complete output, it has a marker file that no reader can parse.
"""

import contextlib
import functools
import itertools
import posixpath
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import RowBatch
from dtrees.data.memory_blocks import BlockSchema, unify_schemas
from dtrees.data.task_executor import TaskExecutor, TaskSpec
from dtrees.inference.destination import Destination, create_upload_path
from dtrees.inference.output_writer import cast_table, is_parquet_output, write_parquet
from dtrees_storage.atomic import flush_to_disk, has_atomic_upload
from dtrees_storage.partial_files import (
    PARTIAL_NAME_PATTERN,
    make_partial_name,
    remove_abandoned_remote_files,
    remove_remote_files,
)
from dtrees_storage.sources.remote import map_requests
from dtrees_storage.temporary import ScratchPaths, start_heartbeat
from dtrees_storage.urls import redact_errors

#: The random suffix makes a reader fail, and not mix two outputs, if it listed the earlier one.
_PART_NAME_PATTERN = re.compile(r"part-[0-9]{5,}-[0-9a-f]{8}\.parquet")
#: Matches the patterns that readers use for the parts, and sorts before them.
_MARKER_NAME = "part-0-INCOMPLETE.parquet"
_MARKER_TEXT = b"dtrees has not finished writing this directory. If it was stopped, run it again.\n"
#: The suffix of the file that a writer owns while it replaces the parts.
_COMMIT_SUFFIX = ".commit"


class StagedPart(NamedTuple):
    path: str
    n_rows: int
    #: The types of the file's columns.
    column_types: BlockSchema


class PartStager:
    """Writes staged parts, in any process. Not a dataclass, which Dask would traverse."""

    def __init__(self, destination: Destination, block_bytes: int, scratch: ScratchPaths) -> None:
        self._destination, self._block_bytes, self._scratch = destination, block_bytes, scratch
        #: The file that exists while the call runs, and whose name prefixes its other files.
        self.owner_path = posixpath.join(destination.path, make_partial_name())

    @redact_errors()
    def is_shared(self) -> bool:
        """Return whether this process sees the caller's directory."""
        return self._destination.filesystem.exists(self.owner_path)

    def make_unshared_error(self, worker_name: str) -> ValueError:
        return ValueError(
            f"With parts=True the workers write to {self._destination.display_name}, but "
            f"{worker_name} does not see the directory that this process created there. Use a "
            "shared filesystem or an object store, or omit parts to write from this process."
        )

    def stage_part(self, tables: Iterator[pa.Table]) -> StagedPart | None:
        """Write `tables`, which have equal canonical types. Return None if there are none."""
        self._require_shared()
        if (first_table := next(tables, None)) is None:
            return None
        names, n_rows, column_types = first_table.column_names, 0, _observe_types(first_table)
        tables = itertools.chain(iter([first_table]), tables)
        del first_table

        def convert_table(table: pa.Table) -> pa.Table:
            nonlocal n_rows, column_types
            n_rows += len(table)
            column_types = column_types.merge(_observe_types(table), names)
            return cast_table(table, column_types)

        path = f"{self.owner_path}.{secrets.token_hex(8)}"
        try:
            with self._destination.wrap_disk_full_errors():
                self._write_file(path, map(convert_table, tables))
            self._require_shared()  # The call may have ended, and have removed its files.
        except BaseException:
            with contextlib.suppress(Exception):
                self._destination.filesystem.rm_file(path)
            raise
        return StagedPart(path, n_rows, column_types)

    @redact_errors()
    def cast_part(self, column_types: BlockSchema, path: str) -> StagedPart | None:
        """Stage a copy of the part at `path` with `column_types`."""
        import pyarrow.parquet as pq

        with self._destination.filesystem.open(path) as file:
            reader = pq.ParquetFile(file)
            tables = map(reader.read_row_group, range(reader.num_row_groups))
            return self.stage_part(cast_table(table, column_types) for table in tables)

    def _require_shared(self) -> None:
        if not self.is_shared():
            raise self.make_unshared_error("a worker")

    def _write_file(self, path: str, tables: Iterator[pa.Table]) -> None:
        if self._destination.is_local:
            write_parquet(Path(path), tables, self._block_bytes)
            flush_to_disk(Path(path))
            return
        with create_upload_path(self._scratch) as temporary_path:
            write_parquet(temporary_path, tables, self._block_bytes)
            with self._destination.wrap_disk_full_errors(), redact_errors():
                self._destination.filesystem.put_file(str(temporary_path), path)


def _observe_types(table: pa.Table) -> BlockSchema:
    return BlockSchema.from_rows(RowBatch(np.zeros(0, np.uint64), table, {}))


class PartWriter:
    """The caller's side of a directory of parts."""

    def __init__(self, destination: Destination) -> None:
        if destination.is_csv:
            raise ValueError(
                "With parts=True the destination is a directory of Parquet files, but "
                f"{destination.display_name} names a CSV file. Pass a directory, or omit parts."
            )
        self._destination, self._filesystem = destination, destination.filesystem
        self._marker_path = self._get_path(_MARKER_NAME)
        self._verified_names: set[str] = set()
        self._check_destination()

    def write(
        self,
        stager: PartStager,
        tasks: Sequence[TaskSpec],
        executor: TaskExecutor,
        empty_table: pa.Table,
    ) -> int:
        """Run `tasks`, which call `stager.stage_part`, and return the number of rows written."""
        with self._destination.wrap_disk_full_errors(), self._register_writer(stager.owner_path):
            for address, is_shared in executor.run_on_workers(stager.is_shared).items():
                if not is_shared:
                    raise stager.make_unshared_error(f"worker {address}")
            parts = list(filter(None, executor.run_tasks("score", tasks)))
            parts = parts or list(filter(None, [stager.stage_part(iter([empty_table]))]))
            parts = _unify_parts(parts, empty_table.column_names, stager, executor)
            self._commit_parts(stager.owner_path, [part.path for part in parts])
        return sum(part.n_rows for part in parts)

    @contextlib.contextmanager
    def _register_writer(self, owner_path: str) -> Iterator[None]:
        """Create the directory and `owner_path`. On exit, remove the writer's hidden files."""
        filesystem, directory = self._filesystem, self._destination.path
        with contextlib.ExitStack() as stack:
            with redact_errors():
                is_new = not filesystem.exists(directory)
                if not filesystem.async_impl:  # Object stores have no directories.
                    filesystem.makedirs(directory, exist_ok=True)
                remove_abandoned_remote_files(filesystem, directory)
                is_empty = all(name.startswith(".") for name in self._destination.list_names())
                stack.callback(self._clean_up, owner_path, is_new, is_empty)
                if is_empty:
                    self._write_marker()
                self._touch_file(owner_path)
            stack.callback(start_heartbeat(Path(), lambda _: self._touch_file(owner_path)))
            yield

    def _clean_up(self, owner_path: str, was_new: bool, was_empty: bool) -> None:
        """Remove the writer's files, and restore a directory that received no output."""
        with contextlib.suppress(Exception):  # The next call removes what remains.
            with contextlib.suppress(FileNotFoundError):
                self._filesystem.rm_file(owner_path)  # Running tasks now remove their own parts.
            paths = map(self._get_path, self._destination.list_names())
            remove_remote_files(
                self._filesystem, [path for path in paths if path.startswith(owner_path)]
            )
            names = self._destination.list_names()
            other_names = [name for name in names if name != _MARKER_NAME]
            if was_empty and _MARKER_NAME in names and not any(map(_is_output_name, other_names)):
                self._filesystem.rm_file(self._marker_path)
            if was_new and not other_names and not self._filesystem.async_impl:
                self._filesystem.rmdir(self._destination.path)

    @redact_errors()
    def _commit_parts(self, owner_path: str, staged_paths: Sequence[str]) -> None:
        filesystem, commit_path = self._filesystem, owner_path + _COMMIT_SUFFIX
        # Of two writers that create their file and then list, at least one sees the other's.
        self._touch_file(commit_path)
        for name in self._destination.list_names():
            match = PARTIAL_NAME_PATTERN.fullmatch(name)
            if match and match["suffix"] == _COMMIT_SUFFIX and self._get_path(name) != commit_path:
                raise FileExistsError(
                    f"Another call is replacing {self._destination.display_name}. Wait for it, or "
                    f"remove the file {name} there if that call was killed."
                )
        old_paths = list(map(self._get_path, self._check_destination()))
        self._write_marker()
        n_digits, token = max(5, len(str(len(staged_paths) - 1))), secrets.token_hex(4)
        move_file = filesystem.cp_file if has_atomic_upload(filesystem) else filesystem.mv

        def publish_part(index: int) -> None:
            name = f"part-{index:0{n_digits}}-{token}.parquet"
            move_file(staged_paths[index], self._get_path(name))

        map_requests(publish_part, range(len(staged_paths)), filesystem)
        map_requests(filesystem.rm_file, old_paths, filesystem)
        self._flush_directory()
        filesystem.rm_file(self._marker_path)
        self._flush_directory()

    @redact_errors()
    def _check_destination(self) -> list[str]:
        """Return the names of the existing parts. Raise FileExistsError if they must be kept."""
        all_names = self._destination.list_names()
        names = [name for name in all_names if name != _MARKER_NAME and not name.startswith(".")]
        new_paths = [self._get_path(name) for name in names if name not in self._verified_names]
        is_output = functools.partial(is_parquet_output, self._destination)
        has_only_parts = all(map(_PART_NAME_PATTERN.fullmatch, names)) and all(
            map_requests(is_output, new_paths, self._filesystem)
        )
        is_complete = bool(names) and _MARKER_NAME not in all_names
        self._destination.require_replaceable(is_complete, not has_only_parts)
        self._verified_names.update(names)
        return names

    def _get_path(self, name: str) -> str:
        return posixpath.join(self._destination.path, name)

    def _touch_file(self, path: str) -> None:
        self._filesystem.pipe_file(path, b"dtrees")

    def _write_marker(self) -> None:
        self._filesystem.pipe_file(self._marker_path, _MARKER_TEXT)
        self._flush_directory()

    def _flush_directory(self) -> None:
        if self._destination.is_local:
            flush_to_disk(Path(self._destination.path))


def _is_output_name(name: str) -> bool:
    """Return whether the file is a part, or belongs to a running writer."""
    return bool(_PART_NAME_PATTERN.fullmatch(name) or PARTIAL_NAME_PATTERN.fullmatch(name))


def _unify_parts(
    parts: list[StagedPart], names: list[str], stager: PartStager, executor: TaskExecutor
) -> list[StagedPart]:
    """Rewrite the parts whose types differ from the common ones, as Dask partitions' may."""
    column_types = unify_schemas((part.column_types for part in parts), names)
    assert column_types is not None
    expected_types = column_types.get_feature_types(len(names))
    tasks = {
        index: TaskSpec(functools.partial(stager.cast_part, column_types, part.path))
        for index, part in enumerate(parts)
        if part.column_types.get_feature_types(len(names)) != expected_types
    }
    cast_parts = dict(zip(tasks, executor.run_tasks("score", list(tasks.values())), strict=True))
    return [cast_parts.get(index, part) for index, part in enumerate(parts)]
