"""Helpers that write test files and read sources."""

import pickle

import pyarrow as pa

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.source import run_with_type_promotion


def read_source(data, columns=None, drop=(), batch_bytes=2**20, **options):
    """Read all partitions of `data` into one table, after a pickle round trip as on a cluster."""

    def read_partitions(source):
        partitions = pickle.loads(pickle.dumps(source.partitions))
        batches = [
            batch
            for partition in partitions
            for batch in partition.iter_batches(source.schema, batch_bytes)
        ]
        for batch in batches:
            for field, values in zip(source.schema, batch.columns, strict=True):
                assert values.type == field.type or field.type == pa.string()
        return pa.Table.from_batches(
            [batch.cast(source.schema) for batch in batches], source.schema
        )

    source = open_source(data, ReadOptions(**options), columns=columns, drop=drop)
    return run_with_type_promotion(source, read_partitions)


def iter_source_batches(source, batch_bytes=2**14):
    for partition in source.partitions:
        yield from partition.iter_batches(source.schema, batch_bytes)


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
