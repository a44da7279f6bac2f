import copy
import json
import pickle
import random
import re

import pyarrow as pa
import pytest

from dtrees import ingest, open_dataset
from dtrees_storage.dataset.manifest import (
    CorruptDatasetError,
    compute_digest,
    encode_document,
    encode_json,
)
from tests.storage.dataset.tables import make_events, read_all_files

UNEXPECTED_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    2**31,
    2**70,
    0.5,
    "",
    "int8",
    "../..",
    [],
    {},
    [[]],
    [0],
]


def flip_bit(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


CORRUPTIONS = {
    "missing": lambda path, data: path.unlink(),
    "empty": lambda path, data: path.write_bytes(b""),
    "truncated": lambda path, data: path.write_bytes(data[:-1]),
    "flipped early": lambda path, data: path.write_bytes(flip_bit(data, 5)),
    "flipped midway": lambda path, data: path.write_bytes(flip_bit(data, len(data) // 2)),
    "flipped late": lambda path, data: path.write_bytes(flip_bit(data, len(data) - 2)),
}


@pytest.fixture
def dataset(roots):
    return ingest(make_events(), roots)


@pytest.fixture
def manifest_path(dataset, roots):
    return roots[0] / "manifest-000001.json"


def load_document(path):
    document = json.loads(path.read_bytes())
    del document["checksum"]
    return document


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corruption_of_any_file_raises_an_error_that_names_it(dataset, roots, corruption):
    for path, data in read_all_files(*roots).items():
        CORRUPTIONS[corruption](path, data)
        with pytest.raises(CorruptDatasetError, match=re.escape(str(path))):
            dataset.verify()
        if path.name.startswith("c."):
            with pytest.raises(CorruptDatasetError, match=re.escape(str(path))):
                dataset.to_arrow()
        elif path.parent in roots:
            with pytest.raises(OSError, match=re.escape(str(path.parent))):
                open_dataset(roots[1])
        path.write_bytes(data)
    dataset.verify()


def test_valid_file_at_the_wrong_path_is_detected(tmp_path):
    dataset = ingest(pa.table({"x": [1]}), tmp_path).append(pa.table({"x": [2]}))
    first_path, second_path = sorted(tmp_path.rglob("c.0.0"))
    second_path.write_bytes(first_path.read_bytes())
    with pytest.raises(CorruptDatasetError, match="checksum") as exc_info:
        dataset.to_arrow()
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


@pytest.mark.parametrize("name", ["manifest-000001.json", "dtrees-root.json"])
def test_corrupt_dataset_can_be_replaced_with_overwrite(dataset, roots, name):
    (roots[0] / name).write_text("{")
    with pytest.raises(FileExistsError):
        ingest(make_events(10), roots)
    ingest(make_events(10), roots, overwrite=True)
    assert open_dataset(roots[1]).to_arrow() == make_events(10)


def test_newer_format_version_requires_an_upgrade(manifest_path):
    document = load_document(manifest_path) | {"version": 3}
    manifest_path.write_bytes(
        encode_json(document | {"checksum": compute_digest(encode_json(document))})
    )
    with pytest.raises(ValueError, match="Upgrade dtrees"):
        open_dataset(manifest_path.parent)


@pytest.mark.parametrize(
    "overrides",
    [{"name": "../outside"}, {"name": "/outside"}, {"n_rows": 10**12}, {"first_id": 5}],
    ids=str,
)
def test_manifest_with_an_invalid_block_record_is_rejected(manifest_path, overrides):
    document = load_document(manifest_path)
    document["segments"][0]["blocks"][0] |= overrides
    manifest_path.write_bytes(encode_document(document))
    with pytest.raises(CorruptDatasetError, match="manifest-000001"):
        open_dataset(manifest_path.parent)


def test_manifest_cannot_list_a_root_of_another_dataset(manifest_path, tmp_path):
    ingest(make_events(), tmp_path / "other")
    manifest_path.write_bytes(
        encode_document(load_document(manifest_path) | {"roots": [".", "../../other"]})
    )
    with pytest.raises(FileNotFoundError, match="does not refer to"):
        open_dataset(manifest_path.parent)
    ingest(make_events(10), manifest_path.parent, overwrite=True)
    open_dataset(tmp_path / "other").verify()


def test_symlink_to_a_file_outside_the_root_is_rejected(dataset, roots, tmp_path):
    path = next(roots[0].rglob("c.0.0"))
    path.symlink_to(path.rename(tmp_path / "outside"))
    with pytest.raises(CorruptDatasetError, match="inside its root"):
        dataset.to_arrow()


def test_huge_or_deeply_nested_manifests_are_rejected(manifest_path):
    manifest_path.write_text("[" * 100_000)
    with pytest.raises(CorruptDatasetError, match="is corrupt"):
        open_dataset(manifest_path.parent)
    with manifest_path.open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(CorruptDatasetError, match="exceeds"):
        open_dataset(manifest_path.parent)
    manifest_path.unlink()


def iter_containers_and_keys(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from iter_containers_and_keys(node[key])


def mutate_document(document, rng):
    document = copy.deepcopy(document)
    node, key = rng.choice(list(iter_containers_and_keys(document)))
    if (choice := rng.random()) < 0.2:
        del node[key]
    elif choice < 0.5 and type(node[key]) is int:
        node[key] += rng.choice([-1, 1])
    else:
        node[key] = rng.choice(UNEXPECTED_VALUES)
    return document


def is_rejected(root):
    """Return whether reading the dataset raises an error that names its path.

    If reading succeeds, assert that the table is valid.
    """
    try:
        dataset = open_dataset(root)
        table = dataset.to_arrow()
    except (ValueError, OSError) as error:
        if str(root.parent.parent) not in str(error):
            raise
        return True
    table.validate(full=True)
    assert len(table) == dataset.n_rows
    assert dataset.identity
    assert repr(dataset)
    return False


def test_mutated_manifests_with_valid_checksums_are_rejected_or_readable(manifest_path):
    rng, document, n_rejected = random.Random(0), load_document(manifest_path), 0
    for _ in range(500):
        manifest_path.write_bytes(encode_document(mutate_document(document, rng)))
        n_rejected += is_rejected(manifest_path.parent)
    assert n_rejected > 350


def test_mutated_block_metadata_with_valid_checksums_is_rejected_or_readable(manifest_path):
    rng, document, n_rejected = random.Random(0), load_document(manifest_path), 0
    block = document["segments"][0]["blocks"][0]
    path = manifest_path.parent / block["name"] / "zarr.json"
    metadata = json.loads(path.read_bytes())
    for _ in range(300):
        path.write_bytes(encode_json(mutate_document(metadata, rng)))
        block["checksum"] = compute_digest(path.read_bytes())
        manifest_path.write_bytes(encode_document(document))
        n_rejected += is_rejected(manifest_path.parent)
    assert n_rejected > 200
