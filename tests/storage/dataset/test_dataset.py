import pickle

import pyarrow as pa
import pytest

from dtrees import ingest
from tests.storage.dataset.tables import ingest_partitions, make_events, read_all_files

N_ROWS = 4000


@pytest.fixture
def dataset(roots):
    return ingest(make_events(N_ROWS), roots, shard_key="user")


def read_column(dataset, column="id"):
    return dataset.to_arrow()[column].to_pylist()


def test_a_selection_reads_only_its_columns(dataset, roots):
    for root in roots:
        next(root.rglob("float32/c.0.0")).unlink()
    assert dataset.select(["User ", "id"]).to_arrow() == make_events(N_ROWS).select(["user", "id"])
    with pytest.raises(ValueError, match="no column 'amount'"):
        dataset.select("id").select("amount")


def test_split_partitions_the_rows_preserves_their_ids_and_writes_no_file(dataset, roots):
    files = read_all_files(*roots)
    train, test = dataset.split(test_size=0.1)
    assert sorted(read_column(train) + read_column(test)) == list(range(N_ROWS))
    assert read_column(test) == sorted(read_column(test))
    assert test.n_rows == len(read_column(test)) == pytest.approx(400, abs=60)
    for block in test.blocks:
        row_ids, rows = block.read(["id"])
        assert row_ids.tolist() == rows["id"].to_pylist()
    assert read_all_files(*roots) == files


def test_split_by_the_shard_key_keeps_keys_together_and_spans_every_shard(dataset):
    train, test = dataset.split(0.5, by="user")
    assert not set(read_column(train, "user")) & set(read_column(test, "user"))
    assert all(len(block.read([])[0]) for block in (*train.blocks, *test.blocks))
    assert read_column(test.select("id")) == read_column(test)


@pytest.mark.parametrize("by", [None, "user", "amount"])
def test_a_split_does_not_depend_on_how_the_rows_are_stored(dataset, tmp_path, by):
    other_dataset = ingest_partitions(make_events(N_ROWS), tmp_path / "other", [1000, 1001])
    assert read_column(other_dataset.split(by=by)[1]) == read_column(dataset.split(by=by)[1])
    assert read_column(other_dataset.split(by=by, random_state=1)[1]) != read_column(
        other_dataset.split(by=by)[1]
    )


def test_test_size_of_a_nested_split_is_relative_to_its_parent(dataset):
    parent, _ = dataset.split(0.5)
    train, validation = parent.split(0.25)
    assert sorted(read_column(train) + read_column(validation)) == read_column(parent)
    assert validation.n_rows == pytest.approx(500, abs=70)


def test_a_split_may_be_empty(dataset):
    _, test = dataset.split(1e-9)
    assert test.n_rows == 0
    assert test.to_arrow() == make_events()[:0]


@pytest.mark.parametrize("by", [None, "id"])
def test_every_row_is_in_exactly_one_test_fold(dataset, by):
    folds = dataset.folds(3, by=by)
    assert sorted(row for _, test in folds for row in read_column(test)) == list(range(N_ROWS))
    for train, test in folds:
        assert set(read_column(train)) == set(range(N_ROWS)) - set(read_column(test))
        assert test.n_rows == pytest.approx(N_ROWS / 3, abs=100)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("split", {"test_size": 10}, "test_size"),
        ("split", {"test_size": float("nan")}, "test_size"),
        ("split", {"by": "usr"}, "Did you mean 'user'"),
        ("split", {"random_state": None}, "random_state"),
        ("folds", {"n_splits": 1}, "n_splits"),
        ("select", {"columns": []}, "at least one"),
        ("select", {"columns": ["id", "id"]}, "only once"),
    ],
)
def test_invalid_view_arguments_are_rejected(dataset, method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(dataset, method)(**options)


def test_views_and_blocks_round_trip_through_pickle(dataset):
    view = dataset.split(by="user")[1].select("id")
    assert pickle.loads(pickle.dumps(view)).to_arrow() == view.to_arrow()
    block = view.blocks[0]
    assert pickle.loads(pickle.dumps(block)).read(["id"])[1] == block.read(["id"])[1]


def test_identity_changes_with_any_row_or_column(tmp_path):
    variants = [
        {"x": [0.0, 1.0], "t": ["a", ""]},
        {"x": [None, 1.0], "t": ["a", ""]},
        {"x": [-0.0, -1.0], "t": ["a", ""]},
        {"x": [1.0, 0.0], "t": ["", "a"]},
        {"x": [0.0, 1.0], "t": ["a", None]},
        {"x": [0.0, 1.0], "t": ["b", ""]},
        {"x": [0.0, 1.0], "t": ["", "a"]},
        {"x": [0, 1], "t": ["a", ""]},
        {"y": [0.0, 1.0], "t": ["a", ""]},
    ]
    datasets = [ingest(pa.table(columns), tmp_path / f"{i}") for i, columns in enumerate(variants)]
    first = datasets[0]
    datasets += [first.select("x"), first.select(["t", "x"]), *first.split(), *first.split(by="t")]
    assert len({dataset.identity for dataset in datasets}) == len(datasets)
    assert first.select("t").identity == datasets[1].select("t").identity


def test_repr_shows_size_roots_and_columns(dataset, roots):
    assert repr(dataset).splitlines() == [
        "Dataset: 4,000 rows, 3 columns, 2 shards by 'user'",
        *(f"  in {root.resolve()}" for root in roots),
        "  id      int64",
        "  user    string",
        "  amount  float32",
    ]
    assert "about 10% of 4,000 rows, 1 column," in repr(dataset.split(0.1)[1].select("id"))


def test_names_are_escaped_in_text_and_html(tmp_path):
    columns = {"<b>bold</b>": [1], "\x1b[31m": [1]} | {f"x{i}": [1] for i in range(30)}
    dataset = ingest(pa.table(columns), tmp_path / "<i>", shard_key="<b>bold</b>")
    html = dataset._repr_html_()
    assert "&lt;b&gt;bold&lt;/b&gt;" in html
    assert "and 12 more" in html
    assert "<b>" not in html
    assert "<i>" not in html
    assert "\x1b" not in repr(dataset)
