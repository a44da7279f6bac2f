import pyarrow as pa
import pytest

from dtrees_storage.chunked_arrays import combine_chunks, combine_table_chunks


def make_chunk(indices, dictionary, is_ordered=False):
    return pa.DictionaryArray.from_arrays(
        pa.array(indices, pa.int8()), pa.array(dictionary, pa.string()), ordered=is_ordered
    )


@pytest.mark.parametrize(
    "chunks",
    [
        [],
        [make_chunk([1, None], ["a", "b"]), make_chunk([], []), make_chunk([0, 1], ["c", "a"])],
        [make_chunk([1], ["b", "a"], True), make_chunk([0, 1], ["c", "a"], True)],
        [make_chunk([0, 1], ["a", None]), make_chunk([1, 0], ["a", None])],
        [make_chunk([0, 1], ["a", "a"]), make_chunk([1, 0], ["a", "a"])],
    ],
    ids=["no_chunks", "different", "ordered", "null_entry", "duplicate_entry"],
)
def test_combined_dictionaries_equal_those_of_arrow(chunks):
    column = pa.chunked_array(chunks, None if chunks else pa.dictionary("int8", "string"))
    table = pa.table({"text": column, "number": range(len(column))}, metadata={"key": "value"})
    assert combine_chunks(column).equals(column.combine_chunks())
    assert combine_table_chunks(table).equals(table.combine_chunks(), check_metadata=True)
