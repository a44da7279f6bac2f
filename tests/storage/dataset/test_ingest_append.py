import pyarrow as pa
import pytest

from dtrees import ingest, open_dataset
from tests.storage.dataset.tables import ingest_partitions, make_events, read_all_files


def test_append_equals_a_single_ingest_and_rewrites_no_block(tmp_path, roots):
    dataset = ingest(make_events(), roots, shard_key="user", n_shards=3)
    block_files = read_all_files(*(path for root in roots for path in root.glob("segment-*")))
    assert dataset.append(make_events(200, 300).select(["amount", "user", "id"])) is dataset
    reference = ingest(make_events(500), tmp_path / "whole")
    for appended in (dataset, open_dataset(roots[1])):
        appended.verify()
        assert appended.n_rows == 500
        assert appended.to_arrow() == make_events(500)
        assert appended.identity == reference.identity
    assert block_files.items() <= read_all_files(*roots).items()
    user_shard_pairs = {
        (user, block.shard)
        for block in dataset.blocks
        for user in block.read(["user"])[1]["user"].to_pylist()
    }
    assert len(user_shard_pairs) == 101


def test_append_keeps_earlier_views_and_split_assignments(roots):
    dataset = ingest(make_events(), roots)
    _, view_before_append = dataset.split()
    rows = view_before_append.to_arrow()
    _, view_after_append = dataset.append(make_events(300, 300)).split()
    assert view_before_append.to_arrow() == rows == view_after_append.to_arrow()[: len(rows)]
    assert view_after_append.n_rows > view_before_append.n_rows


def test_stale_handle_appends_to_the_latest_snapshot(roots):
    first_handle, second_handle = ingest(make_events(), roots), open_dataset(roots[0])
    first_handle.append(make_events(100, 300))
    assert second_handle.append(make_events(100, 400)).to_arrow() == make_events(500)


def test_append_to_an_overwritten_dataset_is_rejected(roots):
    stale_handle = ingest(make_events(), roots)
    ingest(make_events(10), roots, overwrite=True)
    with pytest.raises(OSError, match="was replaced"):
        stale_handle.append(make_events())


def test_append_promotes_types_and_null_columns_accept_any_type(tmp_path):
    ingested = {"count": pa.array([1], pa.int8()), "note": [None], "tag": ["a"], "price": [3]}
    appended = {"count": [2**40], "note": ["late"], "tag": [None], "price": [0.5]}
    ingest(pa.table(ingested), tmp_path).append(pa.table(appended))
    assert open_dataset(tmp_path).to_arrow() == pa.table(
        {"count": [1, 2**40], "note": [None, "late"], "tag": ["a", None], "price": [3.0, 0.5]}
    )


def test_numeric_csv_values_are_appended_as_text_to_a_text_column(tmp_path):
    (tmp_path / "new.csv").write_text("code,x\n1.50,2\n")
    dataset = ingest(pa.table({"code": ["A1"], "x": [1]}), tmp_path / "data")
    assert dataset.append(tmp_path / "new.csv").to_arrow()["code"].to_pylist() == ["A1", "1.50"]


@pytest.mark.parametrize(
    ("new_columns", "message"),
    [
        ({"id": [1]}, "'x'"),
        ({"idd": [1], "x": [1]}, "missing the dataset's column 'id'. Rename 'idd'"),
        ({"id": [1], "x": ["one"]}, "'x' has type int64 in the dataset but string"),
        ({"id": [0.5], "x": [1]}, "'id'"),  # The stored id would lose its last digit.
    ],
)
def test_incompatible_rows_are_rejected_and_change_no_file(tmp_path, new_columns, message):
    dataset = ingest(pa.table({"id": [2**60 + 1], "x": [1]}), tmp_path)
    files = read_all_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        dataset.append(pa.table(new_columns))
    assert read_all_files(tmp_path) == files


def test_appending_no_rows_changes_nothing(roots):
    dataset = ingest(make_events(), roots)
    files = read_all_files(*roots)
    assert dataset.append(make_events()[:0]).n_rows == 300
    assert read_all_files(*roots) == files


def test_a_view_cannot_be_appended_to(roots):
    dataset = ingest(make_events(), roots)
    for view in (dataset.select("id"), dataset.split()[0]):
        with pytest.raises(ValueError, match="whole dataset"):
            view.append(make_events())


def test_source_metadata_is_kept_by_appends_and_views_but_not_by_an_overwrite(roots):
    metadata = {"missing_values": ["?"], "column_types": {"user": "text"}, "header": None}
    ingest_partitions(make_events(), roots, source_metadata=metadata).append(make_events(10, 300))
    dataset = open_dataset(roots[1])
    dataset.source_metadata["missing_values"].clear()
    assert dataset.split()[0].select("id").source_metadata == metadata
    assert ingest(make_events(), roots, overwrite=True).source_metadata == {}


def test_source_metadata_that_is_not_json_is_rejected_before_any_write(roots):
    with pytest.raises(TypeError, match="not JSON serializable"):
        ingest_partitions(make_events(), roots, source_metadata={"names": {"a"}})
    assert not roots[0].exists()
