"""Locations inside a Hive table keep the keys of the directories that enclose them."""

import fsspec
import pyarrow as pa
import pytest

import dtrees
from tests.storage.sources.helpers import read_source, write_file

PARTITION = "zip=123/city=a%2Fb/day=__HIVE_DEFAULT_PARTITION__"


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "run=3" / "table"
    write_file(root / PARTITION / "0.csv", "x,y\n1,1\n")
    write_file(root / "zip=007/city=c/day=5/0.csv", "x,y\n1,2\n")
    return root


@pytest.mark.parametrize(
    ("working_directory", "location"),
    [
        ("", "zip=123"),
        ("", f"{PARTITION}/"),
        ("", f"{PARTITION}/0.csv"),
        ("", "zip=123/*/*/*.csv"),
        ("", [f"{PARTITION}/0.csv"]),
        ("", "../../latest"),
        (PARTITION, "."),
        (PARTITION, "0.csv"),
        (PARTITION, "*.csv"),
        (PARTITION, ".."),
        (PARTITION, "../../city=a%2Fb"),
    ],
)
def test_partition_has_the_columns_and_types_of_its_table(
    root, tmp_path, monkeypatch, working_directory, location
):
    (tmp_path / "latest").symlink_to(root / PARTITION)
    monkeypatch.chdir(root / working_directory)
    table = read_source(location)
    assert table.to_pylist() == [{"x": 1, "y": 1, "zip": "123", "city": "a/b", "day": None}]
    assert table.schema.types[2:] == [pa.string(), pa.string(), pa.int64()]


def test_url_of_a_partition_keeps_its_keys(root, tmp_path):
    filesystem, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    filesystem.put(str(root), url, recursive=True)
    assert read_source(f"{url}/zip=123/city=a%2Fb").equals(read_source(root)[1:])
    filesystem.rm(url, recursive=True)


def test_stored_columns_and_unrelated_directories_are_not_keys(tmp_path):
    stored = write_file(tmp_path / "x=7" / "0.csv", "x\n1\n")
    unrelated = write_file(tmp_path / "lr=0.1,depth=3" / "0.csv", "x\n2\n")
    unshared = write_file(tmp_path / "run=3" / "0.csv", "x\n3\n")
    assert read_source(stored).to_pydict() == {"x": [1]}
    assert read_source(unrelated).to_pydict() == {"x": [2]}
    assert read_source([unshared, unrelated]).to_pydict() == {"x": [3, 2]}


def test_append_reads_keys_as_the_dataset_expects(tmp_path):
    path = write_file(tmp_path / "source/run=3/zip=5/day=007/0.csv", "x\n2\n").parent
    dataset = dtrees.ingest({"x": [1], "zip": ["x"], "day": [6]}, tmp_path / "dataset")
    expected = {"x": [1, 2], "zip": ["x", "5"], "day": [6, 7]}
    assert dataset.append(path).to_arrow().to_pydict() == expected


def test_constant_key_is_a_feature_only_of_a_model_that_has_it(root):
    model = dtrees.DecisionTreeRegressor().fit(list(root.iterdir()), "y", drop=["city", "day"])
    assert list(model.feature_names_in_) == ["x", "zip"]
    assert model.predict(root / PARTITION).tolist() == [1]
    assert model.predict(root / "zip=007").tolist() == [2]
    assert list(model.fit(root / PARTITION, "y").feature_names_in_) == ["x"]


@pytest.mark.parametrize(
    ("name", "text", "target", "options"),
    [("0.csv", "0,1\n1,2\n", "x0", {"header": False}), ("0.svm", "0 0:1\n1 0:2\n", "label", {})],
)
def test_constant_key_does_not_shift_positional_columns(tmp_path, name, text, target, options):
    paths = [write_file(tmp_path / directory / name, text) for directory in ("run=3", "plain")]
    for train, test in (paths, paths[::-1]):
        model = dtrees.DecisionTreeRegressor().fit(train, target, read_options=options)
        assert model.predict(test, read_options=options).tolist() == [0, 1]
