"""Random sequences of writes, kills and concurrent reads, compared with a pandas model.

For a longer run with other sequences, set STATE_MACHINE_SEED and STATE_MACHINE_SCALE, which
multiplies the number of sequences.
"""

import base64
import functools
import math
import operator
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)
from zarr.core.buffer.cpu import Buffer

from dtrees import ingest, open_dataset
from tests.storage.dataset.interleaving import (
    Trigger,
    intercept_reads,
    intercept_writes,
    run_until_killed,
)
from tests.storage.dataset.tables import assert_tables_equal
from tests.storage.dataset.test_version_1 import APPENDED_ROWS, INGESTED_ROWS

# Hypothesis checks its own generator with `gc.get_referrers`, which skips frozen objects.
pytestmark = pytest.mark.filterwarnings("ignore:It looks like `register_random`")

SEED = int(os.environ.get("STATE_MACHINE_SEED", "0"))
SCALE = int(os.environ.get("STATE_MACHINE_SCALE", "1"))

#: Generated rows have consecutive `id` values from here, which can be recognized in any file.
FIRST_ID = 7_000_000_000
DECIMAL_ID_PATTERN = re.compile(rb"70000\d{5}")
BINARY_ID_PATTERN = re.compile(b".." + FIRST_ID.to_bytes(8, "little")[2:], re.DOTALL)
FIRST_SECOND = 1_700_000_000
#: The long names have a common prefix that exceeds the length of stored text bounds.
USERS = ["NA", "007", "東京", "", "x" * 300 + "a", "x" * 300 + "b"]
#: The types that each column may have in an append, from narrow to wide.
COLUMN_TYPES = {
    "id": [pa.int64()],
    "user": [pa.string()],
    "amount": [pa.float32(), pa.float64()],
    "at": [pa.timestamp("s", "Asia/Tokyo")],
    "token": [pa.string()],
    "extra": [pa.int8(), pa.int32(), pa.float64()],
}
INITIAL_COLUMNS = INGESTED_ROWS.column_names
#: The fixture in format version 1, or a new dataset's (n_roots, n_shards, shard_key).
LAYOUTS = [(2, 3, "user"), "version 1", (1, 1, None), (1, 2, None), (2, 2, "id")]
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


@dataclass(frozen=True)
class Model:
    """The expected content of a dataset. `frame` holds Python objects, so None is not NaN."""

    frame: pd.DataFrame
    schema: pa.Schema

    @classmethod
    def from_table(cls, table):
        return cls(pd.DataFrame(table.to_pydict(), dtype=object), table.schema)

    def to_arrow(self):
        return pa.table({name: list(values) for name, values in self.frame.items()}, self.schema)

    def select_rows(self, mask):
        return Model(self.frame[mask], self.schema)

    def append(self, table):
        types = {}
        for field in [*self.schema, *table.schema]:
            candidates = [types.get(field.name, field.type), field.type]
            types[field.name] = max(candidates, key=COLUMN_TYPES[field.name].index)
        old_rows = self.frame.assign(**dict.fromkeys(types.keys() - set(self.frame)))
        frame = pd.concat([old_rows, Model.from_table(table).frame], ignore_index=True)
        return Model(frame[list(types)], pa.schema(types))


@dataclass(frozen=True)
class Condition:
    """A filter in disjunctive normal form, with an implementation that does not use PyArrow."""

    clauses: list[list[tuple[str, str, Any]]]
    form: str  # "list", "expression" or "negated expression".

    def make_filter(self):
        if self.form == "list":
            return self.clauses
        expression = pq.filters_to_expression(self.clauses)
        return expression if self.form == "expression" else ~expression

    def compute_mask(self, frame):
        """Evaluate in three-valued logic: 0 is false, 0.5 is unknown and 1 is true."""
        values = [
            max(min(evaluate_term(row, *term) for term in clause) for clause in self.clauses)
            for row in frame.to_dict("records")
        ]
        return np.array(values) == (0 if self.form == "negated expression" else 1)


def evaluate_term(row, column, operator_name, literal):
    if operator_name in ("in", "not in"):
        return (row[column] in literal) == (operator_name == "in")
    return 0.5 if row[column] is None else COMPARISONS[operator_name](row[column], literal)


@dataclass(frozen=True)
class Write:
    description: str
    run: Callable[[Any], Any]
    result: Model

    def __repr__(self):
        return self.description


@dataclass
class Reader:
    """A dataset or view that was opened earlier."""

    dataset: Any
    expected: Model
    #: Whether a later write may have removed its blocks.
    may_be_stale: bool = False

    def check_rows(self):
        if (table := read_unless_changed(self.dataset.to_arrow, self.may_be_stale)) is not None:
            assert_tables_equal(table, self.expected.to_arrow())


def read_unless_changed(read, may_be_stale):
    """Return `read()`, or None if it reports, where that is allowed, that the dataset changed."""
    try:
        return read()
    except OSError as error:
        if not (may_be_stale and re.search("open it again", str(error), re.IGNORECASE)):
            raise
    return None


def is_equal(table, model):
    try:
        assert_tables_equal(table, model.to_arrow())
    except AssertionError:
        return False
    return True


def make_time(offset):
    return datetime.fromtimestamp(FIRST_SECOND + offset, UTC)


def find_ids(content):
    """Return the generated ids that occur in `content` as text or as int64."""
    binary_ids = (int.from_bytes(match, "little") for match in BINARY_ID_PATTERN.findall(content))
    return {*binary_ids, *map(int, DECIMAL_ID_PATTERN.findall(content))}


@functools.cache
def find_ids_in_array(metadata, chunk_name, chunk):
    """Return the generated ids in a text or int64 array, as decoded by plain zarr-python."""
    files = {"zarr.json": metadata, chunk_name: chunk}
    store = zarr.storage.MemoryStore({name: Buffer.from_bytes(files[name]) for name in files})
    return find_ids(zarr.open_array(store, mode="r", zarr_format=3)[...].tobytes())


class DatasetMachine(RuleBasedStateMachine):
    def __init__(self, parent, storage_options, layouts):
        super().__init__()
        self.layouts = layouts
        self.directory = f"{parent}/{secrets.token_hex(4)}"
        self.storage_options = storage_options
        self.filesystem, self.path = fsspec.url_to_fs(
            self.directory, use_listings_cache=False, **storage_options
        )
        self.n_generated_rows = 0
        self.readers = []
        self.is_test_row_by_id = {}
        self.models_by_identity = {}

    @initialize(data=st.data())
    def create_dataset(self, data):
        layout = data.draw(st.sampled_from(self.layouts), label="layout")
        self.roots = [f"{self.directory}/a", f"{self.directory}/b"]
        if layout == "version 1":
            fixture = Path(__file__).with_name("version-1")
            self.filesystem.put(str(fixture), self.path, recursive=True)
            table = pa.concat_tables([INGESTED_ROWS, APPENDED_ROWS])
        else:
            n_roots, n_shards, shard_key = layout
            self.roots, table = self.roots[:n_roots], self.draw_rows(data, INITIAL_COLUMNS)
            options = {"n_shards": n_shards, "shard_key": shard_key, "n_jobs": 1}
            ingest(table, self.roots, storage_options=self.storage_options, **options)
        self.model = Model.from_table(table)
        self.check_dataset(self.open())

    def open(self):
        return open_dataset(self.roots[-1], self.storage_options)

    def draw_rows(self, data, names):
        """Draw rows with few distinct values, so that bounds often decide a whole block."""
        n_rows = data.draw(st.sampled_from([12, 1, 3, 30]), label="n_rows")
        rng = np.random.default_rng([SEED, self.n_generated_rows, data.draw(st.integers(0, 99))])
        offsets = range(self.n_generated_rows, self.n_generated_rows + n_rows)
        self.n_generated_rows += n_rows
        types = {name: COLUMN_TYPES[name][rng.integers(len(COLUMN_TYPES[name]))] for name in names}

        def sample_values(candidates):
            indices = rng.choice(len(candidates), rng.choice([1, 2, len(candidates)]))
            return [candidates[index] for index in rng.choice(indices, n_rows)]

        inexact = [0.1] if types["amount"] == pa.float64() else []
        columns = {
            "id": [FIRST_ID + offset for offset in offsets],
            "user": sample_values([*USERS, None]),
            "amount": sample_values([None, math.nan, -0.0, 0.0, 0.25, -3.0, math.inf, *inexact]),
            "at": [None if rng.random() < 0.03 else make_time(200 + offset) for offset in offsets],
            "token": [f"t{FIRST_ID + offset}" for offset in offsets],
            "extra": sample_values([None, -1, -2, -3]),
        }
        return pa.table({name: columns[name] for name in names}, pa.schema(types))

    def draw_condition(self, data, names):
        offsets = st.integers(0, self.n_generated_rows)
        literals = {
            "at": offsets.map(lambda offset: make_time(200 + offset)),
            "id": st.sampled_from([*self.model.frame["id"], FIRST_ID]),
            "user": st.sampled_from(USERS),
            "amount": st.sampled_from([0.0, 0.1, 0.25, -3.0, 20.0, math.inf]),
            "token": offsets.map(lambda offset: f"t{FIRST_ID + offset}"),
            "extra": st.integers(-3, -1),
        }
        terms = [
            st.tuples(st.just(name), st.sampled_from(list(COMPARISONS)), literals[name])
            for name in names
        ] + [
            st.tuples(
                st.just(name),
                st.sampled_from(["in", "not in"]),
                st.lists(literals[name], min_size=1, max_size=3),
            )
            for name in ("id", "user")
        ]
        clauses = st.lists(
            st.lists(st.one_of(terms), min_size=1, max_size=2), min_size=1, max_size=2
        )
        forms = st.sampled_from(["list", "expression", "negated expression"])
        return data.draw(st.builds(Condition, clauses, forms), label="condition")

    def draw_write(self, data):
        """Draw a write, and mark the readers whose blocks it may remove."""
        model, names = self.model, self.model.schema.names
        kind = data.draw(st.sampled_from(["replace", "append", "delete", "compact"]), label="kind")
        for reader in self.readers:
            reader.may_be_stale |= kind != "append"
        if kind == "compact":
            return Write(kind, lambda dataset: dataset.compact(n_jobs=1), model)
        if kind == "delete":
            condition = self.draw_condition(data, names)
            model = model.select_rows(~condition.compute_mask(model.frame))
            row_filter = condition.make_filter()
            return Write(kind, lambda dataset: dataset.delete(row_filter, n_jobs=1), model)
        new_name = data.draw(st.sampled_from(["token", "extra", "id"]), label="new column")
        rows, row_filter = self.draw_rows(data, list(dict.fromkeys([*names, new_name]))), None
        if kind == "replace":
            condition = self.draw_condition(data, names)
            # `append` requires the new rows to match, so a condition that none matches is not used.
            if (mask := condition.compute_mask(Model.from_table(rows).frame)).any():
                rows, row_filter = rows.filter(mask), condition.make_filter()
                model = model.select_rows(~condition.compute_mask(model.frame))
        return Write(
            kind,
            lambda dataset: dataset.append(rows, replace=row_filter, n_jobs=1),
            model.append(rows),
        )

    def finish_write(self, write, dataset):
        self.model = write.result
        self.check_dataset(dataset)
        # A delete also removes what killed writers left, even if it matches no row.
        if write.description != "compact":
            live_ids = {row_id for row_id in self.model.frame["id"] if row_id >= FIRST_ID}
            assert self.find_stored_ids() == live_ids

    def check_dataset(self, dataset):
        table = dataset.to_arrow()
        assert_tables_equal(table, self.model.to_arrow())
        assert len(dataset) == len(table)
        assert is_equal(table, self.models_by_identity.setdefault(dataset.identity, self.model))
        test_ids = set(dataset.select("id").split(0.5)[1].to_arrow()["id"].to_pylist())
        for row_id in self.model.frame["id"]:
            is_test_row = row_id in test_ids
            assert self.is_test_row_by_id.setdefault(row_id, is_test_row) == is_test_row

    def find_stored_ids(self):
        """Return the generated ids that occur in any file, whether or not the manifest lists it."""
        paths = self.filesystem.find(self.path)
        pattern = re.compile(r"/(text|int64)/[^/]*$|/[^/]*manifest[^/]*$|partial$")
        files = self.filesystem.cat(list(filter(pattern.search, paths)))
        ids = set()
        for path, content in files.items():
            directory, _, name = path.rpartition("/")
            if name in ("c.0", "c.0.0"):
                assert f"{directory}/zarr.json" in files, f"{path} belongs to no array."
                ids |= find_ids_in_array(files[f"{directory}/zarr.json"], name, content)
            else:
                bounds = map(base64.b64decode, re.findall(rb'"bounds": ?"([^"]*)"', content))
                ids |= find_ids(b"".join([content, *bounds]))
        return ids

    @rule(data=st.data())
    def write(self, data):
        write, dataset = self.draw_write(data), self.open()
        identity = dataset.identity
        assert write.run(dataset) is dataset
        self.finish_write(write, dataset)
        if write.description == "compact":
            assert dataset.identity == identity

    @rule(data=st.data(), operation_index=st.integers(0, 90), should_retry=st.booleans())
    def kill_writer(self, data, operation_index, should_retry):
        write = self.draw_write(data)
        is_killed = run_until_killed(lambda: write.run(self.open()), operation_index)
        dataset = self.open()
        is_committed = not is_killed or is_equal(dataset.to_arrow(), write.result)
        if should_retry and (not is_committed or write.description == "delete"):
            self.finish_write(write, write.run(dataset))
        else:
            self.model = write.result if is_committed else self.model
            self.check_dataset(dataset)

    @rule(data=st.data(), operation_index=st.integers(0, 60))
    def read_while_writer_is_paused(self, data, operation_index):
        write, dataset = self.draw_write(data), self.open()

        def check_readers():
            table = self.open().to_arrow()
            assert is_equal(table, self.model) or is_equal(table, write.result)
            for reader in self.readers:
                reader.check_rows()

        trigger = Trigger(operation_index, check_readers)
        with intercept_writes(trigger):
            write.run(dataset)
        trigger.raise_action_error()
        self.finish_write(write, self.open())

    @rule(data=st.data(), operation_index=st.integers(0, 12))
    def write_while_reader_is_paused(self, data, operation_index):
        write, dataset = self.draw_write(data), self.open()
        trigger = Trigger(operation_index, lambda: write.run(dataset))
        with intercept_reads(trigger):
            table = read_unless_changed(self.open().to_arrow, write.description != "append")
        trigger.raise_action_error()
        assert table is None or is_equal(table, self.model) or is_equal(table, write.result)
        if trigger.has_fired:
            self.finish_write(write, dataset)

    @rule(data=st.data())
    def write_through_an_older_snapshot(self, data):
        dataset = self.open()
        for writer in (self.open(), dataset):
            write = self.draw_write(data)
            self.finish_write(write, write.run(writer))

    @rule(data=st.data(), n_filters=st.integers(0, 2), should_defer_read=st.booleans())
    def open_view(self, data, n_filters, should_defer_read):
        view, expected = self.open(), self.model
        for _ in range(n_filters):
            condition = self.draw_condition(data, expected.schema.names)
            view = view.filter(condition.make_filter())
            expected = expected.select_rows(condition.compute_mask(expected.frame))
        self.readers = [*self.readers[-1:], Reader(view, expected)]
        if not should_defer_read:
            self.readers[-1].check_rows()
            assert len(view) == len(expected.frame)
            # Blocks number their rows as a table of just those rows would.
            ids_by_position = {}
            for positions, table in (block.read(["id"]) for block in view.blocks):
                ids_by_position.update(zip(positions, table["id"].to_pylist(), strict=True))
            assert ids_by_position == dict(enumerate(expected.frame["id"]))

    @rule()
    def read_older_snapshots(self):
        for reader in self.readers:
            reader.check_rows()

    def teardown(self):
        if hasattr(self, "model"):
            self.open().verify()


def run_machine(parent, storage_options, layouts, n_sequences, n_steps):
    run_state_machine_as_test(
        seed(SEED)(lambda: DatasetMachine(parent, storage_options, layouts)),
        settings=settings(
            max_examples=n_sequences * SCALE,
            stateful_step_count=n_steps,
            database=None,
            deadline=None,
            phases=[Phase.generate],  # Shrinking a failure would exceed the test's timeout.
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.timeout(180 * SCALE)
def test_dataset_on_local_disks_matches_the_model(tmp_path):
    run_machine(tmp_path, {}, LAYOUTS, n_sequences=6, n_steps=10)


@pytest.mark.timeout(180 * SCALE)
def test_dataset_on_s3_matches_the_model(bucket, options):
    # Each block takes dozens of requests, so only a longer run uses several shards.
    layouts, n_steps = (LAYOUTS, 6) if SCALE > 1 else ([(1, 1, None)], 3)
    run_machine(bucket, options, layouts, n_sequences=2, n_steps=n_steps)
