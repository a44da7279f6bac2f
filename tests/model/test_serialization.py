import contextlib
import datetime
import errno
import json
import os
import signal
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from dtrees.explain.shap import TreeExplainer
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.serialization import (
    _build_sections,
    encode_sections,
    from_bytes,
    load_model,
    save_model,
    to_bytes,
)
from dtrees.model.tree import Tree
from tests.model.random_models import (
    MIXED_FEATURES,
    NUMERIC_FEATURES,
    make_random_ensemble,
    make_random_table,
    make_stump,
)

VERSION_1_PATH = Path(__file__).with_name("version-1.dtrees")
MODEL = make_random_ensemble(
    0, n_trees=3, n_splits=5, n_outputs=2, width=2, multiway=True, link="softmax", divisor=3
)


def append_checksum(body):
    return bytes(body) + xxhash.xxh3_128_digest(bytes(body))


@pytest.mark.parametrize("location", ["model.dtrees", "memory://models/model.dtrees"])
def test_model_round_trips(tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    model = replace(MODEL, metadata={"classes": ["ü", True, 2**63], "loss": [0.1]})
    save_model(model, location)
    loaded = load_model(location)
    assert (loaded.features, loaded.link, loaded.divisor) == (model.features, "softmax", 3)
    assert (loaded.metadata, loaded.base.tolist()) == (model.metadata, model.base.tolist())
    for loaded_tree, tree in zip(loaded.trees, model.trees, strict=True):
        assert loaded_tree == tree
    assert to_bytes(loaded) == to_bytes(model)


@pytest.mark.parametrize(
    "categories",
    [
        pa.array([], pa.string()),
        pa.array(["a\0\n", "日本"], pa.large_string()),
        pa.array([True, False]),
        pa.array([2**64 - 1], pa.uint64()),
        pa.array([0.1, np.inf], pa.float32()),
        pa.array([datetime.date(2020, 1, 1)]),
        pa.array([1], pa.timestamp("ns", "Asia/Tokyo")),
    ],
)
def test_categories_of_any_type_round_trip(categories):
    model = Ensemble([Feature("c", "category", str(categories.type), categories)], [], [0.0])
    assert from_bytes(to_bytes(model)).features == model.features


def test_format_version_1_file_loads():
    model = load_model(VERSION_1_PATH)
    rows = pa.table(
        {"x": [0.0, 1.0, None], "town": ["Oslo", "Rome", "Bern"], "id": [7, 2**60, 2**61]}
    )
    assert model.predict_margins(rows).tolist() == [
        [(10 + 1 + 2 + 1) / 2],
        [(10 + 2 + 1 + 1) / 2],
        [(10 + 2 + 1 + 2) / 2],
    ]
    assert model.metadata == {"note": "three stumps"}


def test_serialized_random_tree_uses_less_than_20_bytes_per_node():
    rng, n_splits = np.random.default_rng(0), 20_000
    n_nodes = 2 * n_splits + 1
    tree = Tree(
        feature=np.append(rng.integers(5, size=n_splits), np.full(n_splits + 1, -1)),
        child=np.append(1 + 2 * np.arange(n_splits), rng.permutation(n_splits + 1)),
        threshold=rng.normal(size=n_nodes),
        missing=rng.integers(2, size=n_nodes),
        branches=np.empty(0),
        values=rng.normal(size=(n_splits + 1, 1)),
        weight=rng.random(n_nodes),
        gain=rng.random(n_nodes),
    )
    assert len(to_bytes(Ensemble(NUMERIC_FEATURES, [tree], [0.0]))) < 20 * n_nodes


def test_model_above_the_maximum_compression_ratio_loads():
    tree = Tree.from_leaf_values(np.zeros(60_000))
    data = to_bytes(Ensemble([], [tree] * 5, np.zeros(60_000)))
    assert from_bytes(data).trees[4] == tree


def test_every_truncation_and_bit_flip_is_detected():
    data = to_bytes(MODEL)
    for index in range(len(data)):
        for corrupted in (
            data[:index],
            data[:index] + bytes([data[index] ^ 4]) + data[index + 1 :],
        ):
            with pytest.raises(ValueError, match=r"not a dtrees model|version|checksum"):
                from_bytes(corrupted)


def test_error_for_a_non_model_file_includes_its_path(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match=r"table\.csv.*not a dtrees model"):
        load_model(tmp_path / "table.csv")


def test_newer_format_version_raises_with_upgrade_hint():
    body = bytearray(to_bytes(MODEL)[:-16])
    body[8] = 3
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        from_bytes(append_checksum(body))


@pytest.mark.parametrize(
    ("extra_bytes", "message"), [(2**50, "times the file size"), (9, "decompress")]
)
def test_wrong_declared_section_size_raises(extra_bytes, message):
    body = bytearray(to_bytes(MODEL)[:-16])
    struct.pack_into("<Q", body, 12, struct.unpack_from("<Q", body, 12)[0] + extra_bytes)
    with pytest.raises(ValueError, match=message):
        from_bytes(append_checksum(body))


def try_load_and_predict(data, table):
    """Return whether `data` loads. Fail on invalid results or exceptions other than ValueError."""
    try:
        model = from_bytes(data)
    except ValueError:
        return False
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):
        margins, leaves = model.predict_margins(table), model.predict_leaves(table[:20])
        np.testing.assert_array_equal(model.predict_margins(table[:20]), margins[:20])
        assert all(
            (tree.feature[tree_leaves] == -1).all()
            for tree, tree_leaves in zip(model.trees, leaves.T, strict=True)
        )
        TreeExplainer(model).compute_shap_values(table[:2])
    return True


def test_mutated_arrays_with_a_valid_checksum_never_crash_a_kernel():
    rng, table = np.random.default_rng(0), make_random_table(0, MIXED_FEATURES, 2100)
    load_outcomes = []
    for _ in range(600):
        sections = [section.copy() for section in _build_sections(MODEL)]
        section_bytes = sections[rng.integers(len(sections))].view(np.uint8)
        index = rng.integers(len(section_bytes))
        section_bytes[index] = (
            rng.choice([0, 255, 128, int(section_bytes[index]) + 1, int(section_bytes[index]) - 1])
            % 256
        )
        load_outcomes.append(try_load_and_predict(encode_sections(sections), table))
    assert set(load_outcomes) == {True, False}


def test_mutated_compressed_bytes_with_a_valid_checksum_never_crash():
    rng, table = np.random.default_rng(1), make_random_table(0, MIXED_FEATURES, 20)
    data = to_bytes(MODEL)[:-16]
    load_outcomes = []
    for _ in range(500):
        body = bytearray(data)
        body[rng.integers(len(body))] = rng.integers(256)
        load_outcomes.append(try_load_and_predict(append_checksum(body), table))
    assert set(load_outcomes) == {True, False}


@pytest.mark.parametrize("value", [None, -1, 10**400, "x", "null", [], [None], [[1]], {}, {"a": 1}])
def test_a_header_with_wrong_types_never_crashes(value):
    header_json, *arrays = _build_sections(MODEL)
    table, load_outcomes = make_random_table(0, MIXED_FEATURES, 20), []

    def get_objects(header):
        return [header, header["default_features"], *header["features"]]

    for object_index, original in enumerate(get_objects(json.loads(header_json.tobytes()))):
        for key in original:
            header = json.loads(header_json.tobytes())
            get_objects(header)[object_index][key] = value
            mutated = np.frombuffer(json.dumps(header).encode(), np.uint8)
            load_outcomes.append(try_load_and_predict(encode_sections([mutated, *arrays]), table))
    assert False in load_outcomes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"child": np.array([0, 0, 1])}, "child index is out of range"),
        ({"child": np.array([2, 0, 1])}, "no parent"),
        ({"child": np.array([1, 0, 2])}, "value index is out of range"),
        ({"feature": np.array([5, -1, -1])}, "feature index is out of range"),
        ({"feature": np.array([2, -1, -1])}, "branch table is out of range"),
        (
            {"feature": np.array([2, -1, -1]), "branches": np.full(6, 2)},
            "category's branch is out of range",
        ),
        ({"missing": np.array([2, 0, 0])}, "missing-value branch is out of range"),
        ({"threshold": np.full(3, np.nan)}, "threshold is NaN"),
        ({"gain": np.zeros(2)}, "arrays differ"),
        ({"output": 1}, "output is out of range"),
    ],
)
def test_saving_an_invalid_tree_raises(changes, message):
    with pytest.raises(ValueError, match=f"tree 0.*{message}"):
        to_bytes(Ensemble(MIXED_FEATURES, [replace(make_stump(0.0), **changes)], [0.0]))


SAVE_WITH_SIZE_LIMIT_SCRIPT = """
import resource, signal, sys
from dtrees.model.serialization import load_model, save_model
model = load_model(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
save_model(model, sys.argv[2])
"""


@pytest.mark.skipif(os.name == "nt", reason="needs file size limits")
@pytest.mark.parametrize("handler", ["SIG_DFL", "SIG_IGN"], ids=["killed", "write error"])
def test_interrupted_save_preserves_the_existing_file(tmp_path, handler):
    path = tmp_path / "model.dtrees"
    save_model(MODEL, path)
    command = [
        sys.executable,
        "-B",
        "-c",
        SAVE_WITH_SIZE_LIMIT_SCRIPT,
        VERSION_1_PATH,
        path,
        handler,
    ]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert path.read_bytes() == to_bytes(MODEL)
    if handler == "SIG_DFL":
        assert process.returncode == -signal.SIGXFSZ
    else:
        assert f"[Errno {errno.EFBIG}]" in process.stderr
        assert list(tmp_path.iterdir()) == [path]
