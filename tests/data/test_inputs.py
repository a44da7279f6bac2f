"""`open_inputs`, which validates every supported input and converts it to a `BlockTable`."""

import itertools

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.exceptions import DataConversionWarning

from dtrees.data.ingest import ingest
from dtrees.data.inputs import FitInput, open_inputs
from dtrees.model.features import Feature
from dtrees_storage.resources import BudgetError
from tests.data.input_formats import (
    FEATURES,
    FRAME,
    INPUT_FORMATS,
    LABELS,
    MATRIX,
    TABLE_FORMATS,
    TARGET,
    get_expected_schema_and_rows,
    make_dask_frame,
)
from tests.data.table_readers import (
    make_expected_rows,
    make_table,
    read_input_rows,
    read_table_rows,
    write_files,
)


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_every_input_format_produces_the_same_rows_and_leaves_no_scratch_files(
    input_format, tmp_path
):
    fit_input = FitInput(*INPUT_FORMATS[input_format](tmp_path / "data"))
    scratch = tmp_path / "scratch"
    with open_inputs([fit_input], n_threads=2, scratch=scratch) as opened:
        (table,) = opened.tables
        assert (table.schema, read_table_rows(table)) == get_expected_schema_and_rows(input_format)
        assert table.has_names == (input_format in TABLE_FORMATS)
        assert table.metadata_columns == {
            "target": [pa.string() if input_format in TABLE_FORMATS else pa.float64()]
        }
        assert not table.declared_categorical
        assert all(len(block.read([]).ids) for block in table.blocks)
    assert not list(scratch.glob("*"))


def test_in_memory_blocks_share_memory_with_the_input():
    dense = np.zeros((40_000, 5), np.float32)
    sparse = scipy.sparse.random_array((40_000, 50), density=0.02, format="csr", rng=0)
    frame, y = pd.DataFrame({"a": np.arange(40_000.0)}), np.zeros(40_000)
    for X, source_buffer, get_buffer in [
        (dense, dense, lambda features: features),
        (sparse, sparse.data, lambda features: features.data),
        (frame, frame["a"].to_numpy(), lambda features: features["a"].chunk(0).to_numpy()),
    ]:
        for block in make_table(X, y, n_threads=4).blocks:
            features = block.read(range(X.shape[1])).features
            assert np.shares_memory(get_buffer(features), source_buffer)


@pytest.mark.parametrize(
    ("shape", "n_threads", "n_blocks"),
    [
        ((1_000_000, 28), 2, 8),
        ((1_000_000, 28), 3, 12),  # A block has at most 256 MB / 3 / 8.
        ((20_000, 28), 2, 2),
        ((5_000, 28), 8, 1),
        ((100_000, 1_000), 1, 24),
        ((8_192, 50_000), 1, 52),  # 160 rows of 200 kB fit in 256 MB / 8.
    ],
)
def test_blocks_have_equal_sizes_and_their_count_depends_on_shape_and_thread_count(
    shape, n_threads, n_blocks
):
    X = np.broadcast_to(np.float32(0), shape)
    table = make_table(X, X[:, 0], n_threads=n_threads, memory_budget="256MB")
    row_counts = [block.max_rows for block in table.blocks]
    assert (len(row_counts), sum(row_counts)) == (n_blocks, shape[0])
    assert max(row_counts) - min(row_counts) <= 1


@pytest.mark.parametrize(("memory_budget", "n_blocks"), [("1.61GB", 10), ("100GB", 6)])
def test_a_large_memory_budget_increases_the_block_size_up_to_64_mebibytes(memory_budget, n_blocks):
    X = np.broadcast_to(np.float32(0), (100_000, 1_000))  # 400.4 MB with the target.
    assert len(make_table(X, X[:, 0], n_threads=2, memory_budget=memory_budget).blocks) == n_blocks


def test_sparse_blocks_have_similar_nonzero_counts():
    X = scipy.sparse.vstack([np.ones((10_000, 9)), scipy.sparse.eye_array(90_000, 9)], "csr")
    first, second = make_table(X, np.zeros(100_000)).blocks
    assert abs(first.read(range(9)).features.nnz - second.read(range(9)).features.nnz) <= 18


def test_duplicate_sparse_entries_are_summed_without_modifying_the_input():
    X = scipy.sparse.csr_matrix(([1.0, 2.0, 4.0], [1, 0, 1], [0, 3]), (1, 2))
    assert make_table(X, [0]).blocks[0].read([0, 1]).features.data.tolist() == [2, 5]
    assert X.data.tolist() == [1, 2, 4]


def test_a_large_file_is_split_into_ordered_blocks_of_bounded_row_count(tmp_path):
    numbers = np.arange(400_000)
    pd.DataFrame({"x": numbers, "unused": 0}).to_parquet(tmp_path / "long.parquet")
    fit_input = FitInput(tmp_path / "long.parquet", numbers, drop="unused")
    with open_inputs([fit_input], n_threads=1) as opened:
        batches = [block.read([0]) for block in opened.tables[0].blocks]
    assert all(50_000 < len(batch.ids) <= 131_072 for batch in batches)
    for chunks in (
        [batch.ids for batch in batches],
        [batch.features["x"] for batch in batches],
        [batch.metadata_columns["target"][0] for batch in batches],
    ):
        np.testing.assert_array_equal(np.concatenate(chunks), numbers)


def test_small_blocks_of_a_dataset_are_grouped(tmp_path):
    dataset = ingest(FRAME, tmp_path / "data", n_shards=7)
    assert (len(dataset.blocks), len(make_table(dataset, "label").blocks)) == (7, 1)


def test_a_dataset_split_keeps_its_row_ids_with_y_as_a_name_or_an_array(tmp_path):
    train, _ = ingest(FRAME, tmp_path / "data", n_shards=3).split(0.5)
    train_frame = train.to_arrow().to_pandas()
    expected = make_expected_rows(
        train_frame[list(FEATURES)], train_frame["label"], ids=train_frame["id"] - 2**60
    )
    assert read_input_rows(train, "label") == expected
    assert read_input_rows(train, train_frame["label"], drop=["label"]) == expected


def test_block_identities_distinguish_column_selections_and_splits(tmp_path):
    def get_block_identities(X, **options):
        return [block.identity for block in make_table(X, "label", **options).blocks]

    directory, dataset = write_files(FRAME, tmp_path / "a"), ingest(FRAME, tmp_path / "data")
    assert set(get_block_identities(directory)) == {None}
    identities = get_block_identities(dataset)
    assert get_block_identities(dataset) == identities != get_block_identities(dataset, drop=["id"])
    assert get_block_identities(dataset.split()[0]) != get_block_identities(dataset.split()[1])


def test_labels_stay_aligned_with_shuffled_or_randomly_generated_dask_rows():
    frame = dd.from_pandas(FRAME.assign(doubled=FRAME["size"] * 2), 4).shuffle("city")
    assert all(y == [2 * x] for _, (x,), y in read_input_rows(frame[["size"]], frame["doubled"]))
    X = da.zeros((40, 2), chunks=(10, 2)).map_blocks(lambda chunk: np.random.rand(*chunk.shape))
    assert all(y == x[:1] for _, x, y in read_input_rows(X, X[:, 0]))


def test_matrix_chunks_with_different_dtypes_are_promoted():
    chunks = [np.array([[1, 2, 3]], np.int8), np.array([[0.1, 5, 6]])]
    X = da.concatenate([da.from_delayed(dask.delayed(chunk), (1, 3), float) for chunk in chunks])
    assert [x for _, x, _ in read_input_rows(X, np.zeros(2))] == [[1, 2, 3], [0.1, 5, 6]]


def test_partitions_whose_dtypes_differ_from_meta_are_promoted():
    first_partition = pd.DataFrame({"n": [1], "text": pd.Series([None], dtype=object), "y": [0]})
    second_partition = pd.DataFrame(
        {"n": [1.5], "text": pd.Series(["a"], dtype=object), "y": [0.5]}
    )
    with open_inputs(
        [FitInput(make_dask_frame(first_partition, second_partition), "y")], n_threads=1
    ) as opened:
        (table,) = opened.tables
        assert table.schema.types == [pa.float64(), pa.string()]
        assert table.blocks[0].read([0]).features.schema.types == [pa.float64()]
        assert read_table_rows(table) == [(0, [1.0, None], [0.0]), (1, [1.5, "a"], [0.5])]
    with pytest.raises(ValueError, match="'n' is int64 in one partition and string"):
        make_table(make_dask_frame(first_partition, second_partition.assign(n="x")), "y")


def test_a_csv_column_is_promoted_by_a_float_in_its_last_row(tmp_path):
    path = tmp_path / "late.csv"
    path.write_text("x,y\n" + "1,0\n" * 400_000 + "1.5,1\n")
    with open_inputs([FitInput(path, "y")], n_threads=1) as opened:
        assert opened.tables[0].blocks[-1].read([0]).features["x"][-1].as_py() == 1.5


def test_evaluation_sets_inherit_metadata_column_names_and_match_training_features():
    train = FRAME.assign(w=2.0)
    inputs = [
        FitInput(train, "label", weight="w", drop=["id"]),
        FitInput(
            train[["w", "label", "city", "size"]].rename(columns={"city": "City"}).assign(x=0)
        ),
        FitInput(FRAME[["size", "city"]].to_numpy(), LABELS, weight=np.full(600, 2.0)),
    ]
    with open_inputs(inputs, n_threads=1) as opened:
        for table in opened.tables:
            assert table.schema.names == ["size", "city"]
            assert read_table_rows(table) == make_expected_rows(
                FRAME[["size", "city"]], LABELS, train["w"]
            )


def test_an_array_evaluation_set_does_not_inherit_the_weight_column():
    inputs = [FitInput(FRAME, "label", weight="size"), FitInput(MATRIX[:, :2], LABELS)]
    with open_inputs(inputs, n_threads=1) as opened:
        assert list(opened.tables[1].metadata_columns) == ["target"]


def test_model_features_select_the_columns_and_text_features_are_not_parsed_as_numbers(tmp_path):
    model_features = [Feature("code", "category", "string", ["1.50", "x"]), Feature("n")]
    (tmp_path / "new.csv").write_text("y,n,other,code\n0,2,3,1.50\n")
    with open_inputs(
        [FitInput(tmp_path / "new.csv", "y")], n_threads=1, model_features=model_features
    ) as opened:
        assert read_table_rows(opened.tables[0]) == [(0, ["1.50", 2], [0])]
    table = make_table(np.array([["1.50", "2"]]), [0], model_features=model_features)
    assert read_table_rows(table) == [(0, ["1.50", 2], [0])]


def test_targets_and_margins_may_have_several_columns():
    X = FRAME.assign(a=1.0, b=2.0)
    table = make_table(X, ["a", "b"], base_margin=MATRIX[:, :2], drop=["label"])
    assert table.schema.names == list(FEATURES)
    assert read_table_rows(table) == make_expected_rows(FEATURES, *MATRIX.T[:2], X["a"], X["b"])


def test_one_string_per_row_is_read_as_labels_even_if_they_are_column_names():
    X = pd.DataFrame({"a": [1, 2], "b": [3, 4]})
    assert read_input_rows(X, ["b", "a"]) == [(0, [1, 3], ["b"]), (1, [2, 4], ["a"])]


@pytest.mark.parametrize(
    "labels", [[True, False], [2**63 + 1, 2**63], [b"a", b"b"], ["é", ""], [-1, 7]], ids=str
)
def test_label_values_are_preserved(labels):
    for y, X in itertools.product([labels, pd.Categorical(labels)], [np.eye(2), da.eye(2)]):
        assert [label for _, _, (label,) in read_input_rows(X, y)] == labels


def test_only_non_text_categorical_columns_are_in_declared_categorical():
    X = FRAME.astype({"id": "category", "city": "category"})
    for table in (X, pa.table(X), dd.from_pandas(X, 2)):
        assert make_table(table, "label").declared_categorical == {"id"}


class ArrayLike:
    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.values)


@pytest.mark.parametrize(
    "make_array_like",
    [
        list,
        ArrayLike,
        pd.DataFrame,
        lambda X: np.array(X, object),
        lambda X: np.array(X, str),
        lambda X: np.array(X, np.float16),
        lambda X: np.array(X).view(np.matrix),
    ],
)
def test_array_likes_are_read_as_unnamed_numeric_features(make_array_like):
    table = make_table(make_array_like([[1.5, 2.0], [3.0, 4.0]]), ArrayLike([0, 1]))
    assert (table.schema.names, table.has_names) == (["x0", "x1"], False)
    assert read_table_rows(table) == [(0, [1.5, 2], [0]), (1, [3, 4], [1])]


def test_arrays_support_strings_masked_values_and_dropped_columns():
    mixed = [["a", 2**60 + 1, 1, 0], [None, None, "b", 0]]
    expected = [(0, ["a", 2**60 + 1, "1"], [0]), (1, [None, None, "b"], [1])]
    assert read_input_rows(mixed, [0, 1], drop=[3]) == expected
    assert read_input_rows(np.ma.masked_equal([[1, 9]], 9), [0]) == [(0, [1, None], [0])]
    assert read_input_rows(np.array([[1, 2, 3]]), [0], drop=["x1"]) == [(0, [1, 3], [0])]


def test_a_column_vector_target_warns():
    with pytest.warns(DataConversionWarning, match="column-vector y was passed"):
        assert read_input_rows(MATRIX, TARGET[:, None]) == make_expected_rows(MATRIX, TARGET)


@pytest.mark.parametrize(
    ("fit_input", "message"),
    [
        (FitInput(TARGET, TARGET), "Expected 2D array, got 1D array.*Reshape your data"),
        (FitInput(FRAME["size"], TARGET), "Reshape your data"),
        (FitInput(da.zeros(5), TARGET), "Reshape your data"),
        (FitInput(np.empty((0, 3)), []), r"0 sample\(s\)"),
        (FitInput(make_dask_frame(FRAME[:0]), "label"), r"0 sample\(s\)"),
        (
            FitInput(np.empty((12, 0)), [0] * 12),
            r"0 feature\(s\) \(shape=\(12, 0\)\) while a minimum",
        ),
        (FitInput(MATRIX + 1j, TARGET), "Complex data not supported"),
        (FitInput(MATRIX), "requires y to be passed, but the target y is None"),
        (FitInput(MATRIX, TARGET[1:]), "X has 600 rows but y has 599"),
        (FitInput(da.from_array(MATRIX), da.zeros(601)), "X has 600 rows but y has 601"),
        (
            FitInput(make_dask_frame(FEATURES), make_dask_frame(FRAME[1:])["label"]),
            "600 rows but y has 599",
        ),
        (FitInput(MATRIX, TARGET, weight=MATRIX), "sample_weight has 4 columns"),
        (FitInput(MATRIX, 3), "y must be a column name or contain one value per row"),
        (FitInput(MATRIX, ["a", 1] * 300), "Unknown label type"),
        (FitInput(MATRIX, "label"), "X is an array and has no column 'label'"),
        (FitInput(FRAME, "lable"), "Did you mean 'label'"),
        (FitInput(FRAME, ["size", "lable"]), "Did you mean 'label'"),
        (FitInput(FRAME, "label", drop=["citty"]), "Did you mean 'city'"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(fit_input, message):
    with pytest.raises(ValueError, match=message), open_inputs([fit_input], n_threads=1):
        pass


def test_values_that_are_neither_text_nor_numbers_raise_type_error():
    with pytest.raises(TypeError, match=r"argument must be .* string.* number"):
        make_table(np.array([[{"a": 1}], [1.0]], object), [0, 1])


def test_features_that_differ_from_the_model_are_rejected():
    model_features = [Feature("size"), Feature("town")]
    with pytest.raises(ValueError, match="no column 'town'"):
        make_table(FRAME, "label", model_features=model_features)
    with pytest.raises(ValueError, match="X has 4 features, but dtrees is expecting 2 features"):
        make_table(MATRIX, TARGET, model_features=model_features)


def test_a_memory_budget_too_small_for_reading_is_rejected(tmp_path):
    inputs = [FitInput(write_files(FRAME, tmp_path), "label")]
    with (
        pytest.raises(BudgetError, match="24MB"),
        open_inputs(inputs, n_threads=1, memory_budget=9),
    ):
        pass


def test_scratch_files_are_removed_after_a_keyboard_interrupt(tmp_path):
    inputs = [FitInput(da.from_array(MATRIX), TARGET)]

    def open_inputs_and_interrupt():
        with open_inputs(inputs, n_threads=1, scratch=tmp_path):
            assert list(tmp_path.rglob("*.arrows"))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        open_inputs_and_interrupt()
    assert not list(tmp_path.iterdir())
