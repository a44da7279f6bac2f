import shutil

import pytest

from dtrees import ingest, open_dataset
from dtrees_storage.dataset.dataset import is_dataset
from dtrees_storage.dataset.ingest import IngestOptions, ingest_source, write_partitions_on_threads
from dtrees_storage.dataset.manifest import ConcurrentWriteError
from tests.storage.dataset.tables import make_events, make_source, read_all_files


def test_replacing_a_dataset_requires_overwrite(roots):
    ingest(make_events(), roots)
    (roots[0] / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ingest(make_events(10), roots)
    assert open_dataset(roots[1]).n_rows == 300
    ingest(make_events(10), roots, overwrite=True)
    assert open_dataset(roots[1]).to_arrow() == make_events(10)
    assert [len(list(root.glob("segment-*"))) for root in roots] == [1, 1]
    assert (roots[0] / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["thesis.txt", ".git", "manifest-000001.json", "zarr.json"])
@pytest.mark.parametrize("foreign_index", [0, 1])
def test_directory_with_unrelated_files_is_not_modified(roots, foreign_index, name):
    roots[foreign_index].mkdir(parents=True)
    (roots[foreign_index] / name).write_text("mine")
    with pytest.raises(FileExistsError, match="never overwritten"):
        ingest(make_events(), roots, overwrite=True)
    assert [path.name for path in roots[foreign_index].iterdir()] == [name]
    assert not roots[1 - foreign_index].exists()


def test_a_file_is_not_a_root(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(NotADirectoryError, match="file"):
        ingest(make_events(), tmp_path / "file", overwrite=True)


def test_root_of_another_dataset_is_rejected(tmp_path, roots):
    ingest(make_events(), roots)
    for other_roots in ([roots[1]], roots[::-1], [tmp_path / "new", roots[0]]):
        with pytest.raises(FileExistsError, match="belongs to the dataset"):
            ingest(make_events(10), other_roots, overwrite=True)
    open_dataset(roots[1]).verify()


def test_replacing_blocks_whose_first_root_is_missing_requires_overwrite(roots):
    ingest(make_events(), roots)
    shutil.rmtree(roots[0])
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ingest(make_events(10), roots)
    assert ingest(make_events(10), roots, overwrite=True).n_rows == 10


def test_overwrite_empties_a_root_that_it_no_longer_uses(roots):
    ingest(make_events(), roots)
    assert ingest(make_events(10), roots[0], overwrite=True).to_arrow() == make_events(10)
    assert not list(roots[1].iterdir())


def test_roots_can_be_moved_together(tmp_path):
    ingest(make_events(), [tmp_path / "old" / "a", tmp_path / "old" / "b"])
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert open_dataset(moved / "b").append(make_events(10, 300)).to_arrow() == make_events(310)


def test_separately_moved_roots_can_be_opened_as_a_list(tmp_path, roots):
    ingest(make_events(), roots)
    moved = [roots[0], roots[1].rename(tmp_path / "elsewhere")]
    with pytest.raises(FileNotFoundError, match="list of all"):
        open_dataset(roots[0])
    assert open_dataset(moved).to_arrow() == make_events()


def test_copy_of_the_first_root_cannot_modify_the_original(tmp_path):
    ingest(make_events(), [tmp_path / "a", tmp_path / "b"])
    copy = shutil.copytree(tmp_path / "a", tmp_path / "copy")
    files = read_all_files(tmp_path / "b")
    with pytest.raises(FileNotFoundError, match="does not refer to"):
        open_dataset([copy, tmp_path / "b"]).append(make_events())
    ingest(make_events(10), copy, overwrite=True)
    assert read_all_files(tmp_path / "b") == files


def test_root_on_other_storage_is_accessed_only_if_listed(tmp_path):
    roots = [tmp_path, f"memory://{tmp_path.name}/[data]"]
    ingest(make_events(), roots)
    for root in roots:
        with pytest.raises(ValueError, match="list of all its roots"):
            open_dataset(root)
    assert open_dataset(roots).append(make_events(10, 300)).to_arrow() == make_events(310)


def test_second_writer_is_rejected_and_readers_are_unaffected(roots):
    dataset = ingest(make_events(), roots)

    def write_and_try_other_writers(plan, partitions):
        results = write_partitions_on_threads(plan, partitions)
        with pytest.raises(ConcurrentWriteError, match="Another writer"):
            open_dataset(roots[1]).append(make_events())
        with pytest.raises(ConcurrentWriteError, match="Another writer"):
            ingest(make_events(), roots, overwrite=True)
        assert open_dataset(roots[0]).to_arrow() == make_events()
        return results

    dataset.append_source(
        make_source(make_events(10, 300)), IngestOptions(write_and_try_other_writers)
    )
    assert open_dataset(roots[0]).to_arrow() == make_events(310)


def test_interrupted_ingest_leaves_no_blocks_and_open_dataset_reports_the_interruption(roots):
    def write_and_interrupt(plan, partitions):
        write_partitions_on_threads(plan, partitions)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ingest_source(make_source(make_events()), roots, IngestOptions(write_and_interrupt))
    assert not [path for root in roots for path in root.glob("segment-*")]
    # The root is still recognized as a dataset, so its files are never read as source files.
    assert is_dataset(roots[0])
    with pytest.raises(FileNotFoundError, match="did not finish"):
        open_dataset(roots[0])
