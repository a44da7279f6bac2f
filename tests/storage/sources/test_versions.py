import os
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.remote import SourceChangedError
from tests.storage.sources.helpers import iter_source_batches, read_source, write_file

ROW_COUNT = 100_000


def write_version(path, version):
    """Write a file with `version` as its values and its mtime. The file size is constant."""
    table = pa.table({"version": np.full(ROW_COUNT, version)})
    if path.suffix == ".csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pq.write_table(table, path, 10_000, use_dictionary=False, compression=None)
    os.utime(path, (version, version))


@pytest.mark.parametrize("name", ["data.csv", "data.parquet"])
@pytest.mark.parametrize("change", ["replace", "rewrite", "truncate"])
@pytest.mark.parametrize("has_read_first_batch", [False, True])
def test_no_batch_is_read_from_a_changed_file(tmp_path, name, change, has_read_first_batch):
    path = tmp_path / name
    write_version(path, 1)
    batches = iter_source_batches(open_source(path))
    if has_read_first_batch:
        assert set(next(batches)["version"].to_pylist()) == {1}
    if change == "replace":
        write_version(tmp_path / f"new-{name}", 2)
        (tmp_path / f"new-{name}").replace(path)
    elif change == "rewrite":
        write_version(path, 2)
    else:
        os.truncate(path, 0)
    with pytest.raises(SourceChangedError, match=rf"{name} changed.*expected size"):
        next(batches)


def test_copy_with_equal_size_and_mtime_is_the_same_version(tmp_path):
    write_version(tmp_path / "data.csv", 1)
    source = open_source(tmp_path / "data.csv")
    shutil.copy2(tmp_path / "data.csv", tmp_path / "copy.csv")
    (tmp_path / "copy.csv").replace(tmp_path / "data.csv")
    assert sum(map(len, iter_source_batches(source))) == ROW_COUNT


def test_changed_target_of_a_symbolic_link_is_rejected(tmp_path):
    write_version(tmp_path / "target.csv", 1)
    (tmp_path / "source").mkdir()
    (tmp_path / "source/link.csv").symlink_to(tmp_path / "target.csv")
    source = open_source(tmp_path / "source")
    assert sum(map(len, iter_source_batches(source))) == ROW_COUNT
    write_version(tmp_path / "target.csv", 2)
    with pytest.raises(SourceChangedError):
        next(iter_source_batches(source))


@pytest.mark.parametrize("layout", [{"zarr_format": 2}, {}, {"shards": (10, 4)}])
# Zarr stores no file for a chunk that contains only the fill value 0.
@pytest.mark.parametrize(("old_value", "new_value"), [(1, 2), (0, 2), (1, 0)])
def test_zarr_chunk_that_is_changed_added_or_deleted_is_rejected(
    tmp_path, set_partition_bytes, layout, old_value, new_value
):
    values = np.repeat([1.0, old_value], 40).reshape(20, 4)
    array = zarr.create_array(tmp_path / "x", data=values, chunks=(5, 2), **layout)
    for path in (tmp_path / "x").rglob("*"):
        os.utime(path, (1, 1))
    set_partition_bytes(320)
    np.testing.assert_array_equal(np.column_stack(read_source(tmp_path / "x").columns), values)
    source = open_source(tmp_path / "x")
    array[15:, 2:] = new_value
    assert sum(map(len, source.partitions[0].iter_batches(source.schema, 999))) == 10
    with pytest.raises(SourceChangedError):
        list(source.partitions[1].iter_batches(source.schema, 999))


def test_resized_zarr_array_is_rejected(tmp_path):
    array = zarr.create_array(tmp_path / "x", data=np.ones((100, 2)), chunks=(100, 2))
    source = open_source(tmp_path / "x")
    array.resize((50, 2))
    with pytest.raises(SourceChangedError, match=r"zarr\.json"):
        next(iter_source_batches(source))


class WrongSizeFileSystem(MemoryFileSystem):
    """Reports the size in the `reported_size` storage option for every file named b.csv."""

    protocol = "wrongsize"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("wrongsize://"))

    def info(self, path, **options):
        return self._replace_size(super().info(path, **options))

    def ls(self, path, detail=True, **options):
        return list(map(self._replace_size, super().ls(path, detail=True, **options)))

    def _replace_size(self, info):
        is_wrong = info["name"].endswith("b.csv")
        return info | {"size": self.storage_options["reported_size"]} if is_wrong else info


@pytest.mark.parametrize("reported_size", [0, None])
def test_file_with_a_wrong_or_unknown_size_is_read(tmp_path, reported_size):
    fsspec.register_implementation("wrongsize", WrongSizeFileSystem)
    files = {"a.csv": b"n\n1\n", "b.csv": b"n\n2\n3\n", "c.csv": b""}
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe({f"/{tmp_path.name}/{name}": content for name, content in files.items()})
    table = read_source(
        f"wrongsize://{tmp_path.name}", storage_options={"reported_size": reported_size}
    )
    filesystem.rm(f"/{tmp_path.name}", recursive=True)
    assert table["n"].to_pylist() == [1, 2, 3]


def test_named_pipe_is_rejected_rather_than_skipped(tmp_path):
    os.mkfifo(tmp_path / "b.csv")
    with pytest.raises(ValueError, match=r"b\.csv is a pipe"):
        read_source([write_file(tmp_path / "a.csv", "n\n1\n"), tmp_path / "b.csv"])
