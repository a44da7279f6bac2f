"""Directories of parts, and the failures of all outputs, with a stub in place of a model."""

import errno
import itertools
import os
from pathlib import Path

import dask
import dask.dataframe as dd
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

from dtrees.data.partitions import Resources
from dtrees.data.task_executor import ThreadExecutor
from dtrees.inference.prediction import RowMapper
from dtrees_storage.temporary import compute_host_id
from tests.data.input_formats import FRAME
from tests.inference.stub_predictors import NAMED_FEATURES, predict_table

EXPECTED = pd.DataFrame({"id": FRAME["id"], "prediction": 2 * FRAME["size"]})


def write_parts(X, destination, function=predict_table, parts=True, **options):
    mapper = RowMapper(NAMED_FEATURES, Resources(n_threads=2))
    return mapper.write_predictions(X, function, destination, "id", parts=parts, **options)


def raise_for_large_input(data):
    if len(data) > 1:
        raise ZeroDivisionError
    return predict_table(data)


@pytest.fixture
def frame():
    return dd.from_pandas(FRAME, 12)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "scores [1]"


def test_parts_are_read_as_one_table_in_input_order(frame, tmp_path):
    output = tmp_path / "new" / "scores"
    assert write_parts(frame, output) == 600
    names = sorted(path.name for path in output.iterdir())
    assert [name[:10] for name in names] == [f"part-{index:05}" for index in range(12)]
    pd.testing.assert_frame_equal(pd.read_parquet(output), EXPECTED)
    assert dd.read_parquet(output)["id"].compute().tolist() == FRAME["id"].tolist()


def test_parts_can_be_written_to_a_url(frame, tmp_path):
    url = f"memory://{tmp_path.name}/scores"
    write_parts(frame, url)
    assert len(fsspec.filesystem("memory").ls(url)) == 12
    pd.testing.assert_frame_equal(pd.read_parquet(url), EXPECTED)


def test_partitions_of_different_types_give_parts_of_one_type(output):
    frames = [FRAME[:2].assign(id=ids) for ids in ([1, 2], [None, None], [0.5, 1.5])]
    partitions = list(map(dask.delayed, [*frames, frames[0][:0]]))
    with dask.config.set({"dataframe.convert-string": False}):
        write_parts(dd.from_delayed(partitions, frames[2][:0], verify_meta=False), output)
    assert [pq.read_schema(path).field("id").type for path in output.iterdir()] == [
        pa.float64()
    ] * 3
    assert pq.read_table(output)["id"].to_pylist() == [1, 2, None, None, 0.5, 1.5]


def test_an_empty_input_gives_a_part_with_only_the_columns(output):
    assert write_parts(FRAME[:0], output) == 0
    assert pd.read_parquet(output).columns.tolist() == ["id", "prediction"]


def test_a_repeated_task_adds_no_rows(frame, output, monkeypatch):
    run_tasks = ThreadExecutor.run_tasks
    monkeypatch.setattr(
        ThreadExecutor, "run_tasks", lambda *arguments: [run_tasks(*arguments) for _ in "12"][1]
    )
    write_parts(frame, output)
    assert len(list(output.iterdir())) == 12
    pd.testing.assert_frame_equal(pd.read_parquet(output), EXPECTED)


def test_only_earlier_parts_are_replaced_and_only_with_overwrite(frame, output):
    write_parts(frame, output)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_parts(FRAME[:5], output)
    write_parts(FRAME[:5], output, overwrite=True)
    assert len(pd.read_parquet(output)) == 5
    FRAME.to_parquet(output / "part-00099-0123abcd.parquet")
    for destination in (output, output.parent, output / "part-00099-0123abcd.parquet"):
        with pytest.raises(FileExistsError, match="not an earlier output"):
            write_parts(FRAME, destination, overwrite=True)
    with pytest.raises(ValueError, match="names a CSV file"):
        write_parts(FRAME, output / "scores.csv")


def test_a_failed_task_leaves_the_destination_as_it_was(frame, output):
    with pytest.raises(ZeroDivisionError):
        write_parts(frame, output, raise_for_large_input)
    assert not output.exists()
    write_parts(FRAME[:5], output)
    paths = set(output.iterdir())
    with pytest.raises(ZeroDivisionError):
        write_parts(frame, output, raise_for_large_input, overwrite=True)
    assert set(output.iterdir()) == paths


def test_an_unfinished_directory_cannot_be_read(frame, output):
    def check_and_predict(data):
        if len(data) > 1:
            with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
                pd.read_parquet(output)
        return predict_table(data)

    write_parts(FRAME, output, check_and_predict)


@pytest.mark.parametrize("method_name", ["mv", "rm_file"])
def test_an_interrupted_replacement_cannot_be_read_and_can_be_repeated(
    frame, output, monkeypatch, method_name
):
    method, call_indices = getattr(LocalFileSystem, method_name), itertools.count()

    def interrupt_second_call(*arguments):
        if next(call_indices) == 1:
            raise KeyboardInterrupt
        method(*arguments)

    write_parts(frame, output)
    monkeypatch.setattr(LocalFileSystem, method_name, interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        write_parts(frame, output, overwrite=True)
    for read_output in (pd.read_parquet, lambda path: dd.read_parquet(path).compute()):
        with pytest.raises(pa.ArrowInvalid, match="INCOMPLETE"):
            read_output(output.rename(output.with_name("renamed")))
        output.with_name("renamed").rename(output)
    write_parts(frame, output)
    pd.testing.assert_frame_equal(pd.read_parquet(output), EXPECTED)


def test_two_calls_do_not_replace_the_parts_at_once(output):
    output.mkdir()
    owner_name = f".dtrees-{compute_host_id()}-{os.getpid()}-{'0' * 16}.partial"
    for name in (owner_name, f"{owner_name}.commit"):
        (output / name).touch()
    with pytest.raises(FileExistsError, match="Another call is replacing"):
        write_parts(FRAME, output)


@pytest.mark.parametrize("parts", [False, True])
def test_the_files_of_a_killed_call_are_removed(output, parts):
    output.mkdir()
    path = output / f".dtrees-{compute_host_id()}-999999999-{'0' * 16}.partial"
    path.touch()
    write_parts(FRAME, output, parts=parts)
    assert not path.exists()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_a_full_disk_is_reported_with_the_destination(tmp_path, monkeypatch, name):
    def link_to_full_device(directory):
        (directory / ".full").symlink_to("/dev/full")
        return directory / ".full"

    monkeypatch.setattr("dtrees_storage.partial_files._create_empty_file", link_to_full_device)
    with pytest.raises(OSError, match=f"{name}: the disk is full. Free disk space") as error:
        write_parts(FRAME, tmp_path / name, parts=False)
    assert error.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())
