"""Workers read the version of each file that the client listed."""

import os
from pathlib import Path

import pytest

import dtrees
from dtrees_storage.sources.remote import SourceChangedError
from tests.integration import fits


def test_lost_block_is_not_rebuilt_from_a_changed_file(shared_cluster, tmp_path):
    def change_file_and_replace_worker():
        fits.ROWS[::-1].to_parquet(path, index=False)
        shared_cluster.resize(0)
        shared_cluster.add_workers()

    path = tmp_path / "rows.parquet"
    fits.ROWS.to_parquet(path, index=False)
    shared_cluster.resize(1)
    callbacks = fits.call_after_round(1, change_file_and_replace_worker)
    with pytest.raises(SourceChangedError, match=r"rows\.parquet"):
        fits.fit_model(path, shared_cluster.client, callbacks=callbacks)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="Requires procfs.")
def test_worker_with_a_different_file_at_the_same_path_is_rejected(
    shared_cluster, tmp_path, monkeypatch
):
    shared_cluster.resize(1)
    (address,) = shared_cluster.workers
    (shared_cluster.get_directory(address) / "rows.csv").write_text("n\n2\n")
    (tmp_path / "rows.csv").write_text("n\n1\n")
    os.utime(tmp_path / "rows.csv", (1, 1))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SourceChangedError, match="different file on this host"):
        dtrees.ingest("/proc/self/cwd/rows.csv", tmp_path / "out", client=shared_cluster.client)
