"""Concatenation of Arrow chunks in the current memory pool.

Arrow unifies the dictionaries of concatenated chunks in its built-in pool, regardless of
`pa.set_memory_pool`. That pool retains several times the size of the dictionaries.
"""

import pyarrow as pa


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    """Like `column.combine_chunks()`, but zero-copy if `column` has exactly one chunk."""
    if column.num_chunks == 1:
        return column.chunk(0)
    if pa.types.is_dictionary(column.type):
        dictionaries = [chunk.dictionary for chunk in column.chunks]
        # Equal dictionaries are kept as they are, because unification rejects null entries.
        if not all(dictionary.equals(dictionaries[0]) for dictionary in dictionaries[1:]):
            column = column.unify_dictionaries()
    return column.combine_chunks()


def combine_table_chunks(table: pa.Table) -> pa.Table:
    """Like `table.combine_chunks()`, but allocate only from the current pool."""
    return combine_dictionary_chunks(table).combine_chunks()


def combine_dictionary_chunks(table: pa.Table) -> pa.Table:
    """Return `table` with one chunk in each dictionary column, which `take` need not unify."""
    if not any(map(pa.types.is_dictionary, table.schema.types)):
        return table
    columns = [
        combine_chunks(column) if pa.types.is_dictionary(column.type) else column
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)
