"""Text encoding across batches and blocks, and the flushes of written blocks."""

import os

import pandas as pd
import pyarrow as pa
import pytest

from dtrees import ingest
from dtrees_storage.dataset import ingest as ingest_module
from dtrees_storage.dataset import roots as roots_module
from tests.storage.dataset.tables import make_events


@pytest.mark.parametrize("shard_key", [None, "text"])
def test_distinct_strings_are_stored_like_their_dictionary_encoding(
    tmp_path, monkeypatch, shard_key
):
    monkeypatch.setattr(ingest_module, "MAX_BLOCK_ROWS", 400)
    strings = [None if row % 97 == 0 else "é" * (row % 2) + str(row % 300) for row in range(1500)]
    strings[5], strings[700:1000] = "", ["repeated"] * 300
    text = pa.chunked_array([strings[:700], strings[700:1000], strings[1000:]])
    checksums = []
    for name, values in {"plain": text, "encoded": text.dictionary_encode()}.items():
        table = pa.table({"text": values})
        dataset = ingest(table, tmp_path / name, shard_key=shard_key, n_shards=2)
        assert dataset.to_arrow()["text"].to_pylist() == strings
        checksums.append([block.checksum for block in dataset.snapshot.manifest.segments[0].blocks])
    assert len(checksums[0]) >= 4
    assert checksums[0] == checksums[1]


def test_segment_directory_is_fsynced_once_after_its_last_block(tmp_path, monkeypatch):
    block_counts = []

    def record_fsync(descriptor):
        for segment in tmp_path.glob("segment-*"):
            if segment.stat().st_ino == os.fstat(descriptor).st_ino:
                block_counts.append(len(list(segment.glob("shard-*"))))

    monkeypatch.setattr(os, "fsync", record_fsync)
    ingest(make_events(), tmp_path, n_shards=3)
    assert block_counts == [0, 3]


def test_flush_starts_the_writeback_of_all_files_before_the_first_fsync(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(roots_module, "start_writeback", lambda path: calls.append("writeback"))
    monkeypatch.setattr(roots_module, "flush_to_disk", lambda path: calls.append("fsync"))
    roots_module.LocalRoot(str(tmp_path)).flush(["segment/a", "segment/b"], "segment")
    assert calls == ["writeback"] * 2 + ["fsync"] * 3


def test_error_for_pd_cut_in_feather_names_a_remedy_that_works(tmp_path):
    frame = pd.DataFrame({"range": pd.cut([15, 1], [0, 5, 20])})
    frame.to_feather(path := tmp_path / "rows.feather")
    with pytest.raises(ValueError, match=r"rows\.feather.*pd\.cut.*rename_categories\(str\)"):
        ingest(path, tmp_path / "dataset")
    frame.assign(range=frame["range"].cat.rename_categories(str)).to_feather(path)
    dataset = ingest(path, tmp_path / "dataset")
    assert dataset.to_arrow()["range"].to_pylist() == ["(5, 20]", "(0, 5]"]
    assert dataset.source_metadata["category_orders"] == {"range": ["(0, 5]", "(5, 20]"]}
