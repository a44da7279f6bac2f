"""Evaluate a PyArrow expression on a table."""

import pyarrow as pa
import pyarrow.compute as pc


def evaluate_expression(expression: pc.Expression, table: pa.Table) -> pa.ChunkedArray:
    """Return the value of `expression` for each row. Only the calling thread is used."""
    from pyarrow import acero  # Imported lazily, because it loads Arrow's dataset libraries.

    nodes = [
        acero.Declaration("table_source", acero.TableSourceNodeOptions(table)),
        acero.Declaration("project", acero.ProjectNodeOptions([expression])),
    ]
    return acero.Declaration.from_sequence(nodes).to_table(use_threads=False).column(0)
