"""The cost of filters, changes and drift checks: `python -m benchmarks.changing_tables`.

The table has 20M events over 365 days. The variants of a comparison run in turn, with the bin cache
disabled, and the median time of each is printed with its ratio to the first variant's.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import dtrees

_N_ROWS = 20_000_000
_N_DAYS = 365
_N_FEATURES = 10
_N_USERS = 1_000_000
_ROW_GROUP_ROWS = 131_072
#: The fits after daily appends and the drift checks use this fraction of the rows.
_SMALL_TABLE_FRACTION = 0.1
_FEATURES = [f"x{index}" for index in range(_N_FEATURES)]
_FILTERS = {
    "the last tenth of the days": pc.field("day") >= _N_DAYS - _N_DAYS // 10,
    "a tenth of every block": pc.field("region") == 0,
}

type Variants = Mapping[str, Callable[[], Any]]


def generate_events(n_rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((_N_FEATURES, n_rows), np.float32)
    logit = x[0] + x[1] * x[2] + np.sin(2 * x[3])
    keys = {
        "day": (np.arange(n_rows) * _N_DAYS // n_rows).astype(np.int32),
        "region": rng.integers(10, size=n_rows, dtype=np.int32),
        "user": rng.integers(_N_USERS, size=n_rows),
    }
    labels = {"y": logit + rng.logistic(size=n_rows) > 0}
    return pa.table(keys | dict(zip(_FEATURES, x, strict=True)) | labels)


class Benchmark:
    def __init__(self, directory: Path, events: pa.Table, n_trees: int, n_repeats: int) -> None:
        self.directory, self.events = directory, events
        self.n_trees, self.n_repeats = n_trees, n_repeats

    def compare(
        self, title: str, variants: Variants, prepare: Callable[[str], Any] = lambda name: None
    ) -> list[Any]:
        """Print the time of each variant, without that of `prepare`. Return their last results."""
        seconds: dict[str, list[float]] = {name: [] for name in variants}
        results = {}
        for repeat in range(self.n_repeats):
            for name in reversed(list(variants)) if repeat % 2 else variants:
                prepare(name)
                start = time.perf_counter()
                results[name] = variants[name]()
                seconds[name].append(time.perf_counter() - start)
        print(f"\n{title}")
        baseline = statistics.median(next(iter(seconds.values())))
        for name, times in seconds.items():
            median, spread = statistics.median(times), f"{min(times):.3f} to {max(times):.3f}"
            print(f"  {name:44}{median:8.3f} s {median / baseline:6.2f}x  ({spread})", flush=True)
        return [results[name] for name in variants]

    def compare_fits(self, title: str, variants: Variants) -> None:
        paths = []
        for index, model in enumerate(self.compare(title, variants)):
            paths.append(self.directory / f"model-{index}")
            model.save(paths[-1])
        if len({path.read_bytes() for path in paths}) > 1:
            raise AssertionError(f"{title}: the model files differ.")

    def fit_model(self, X: Any, **arguments: Any) -> Any:
        model = dtrees.GradientBoostingClassifier(n_estimators=self.n_trees, max_depth=6)
        return model.fit(X, "y", drop=["day", "region", "user"], **arguments)

    def fit_dataset(self, name: str, row_filter: pc.Expression | None = None) -> Any:
        """Open the dataset again, so that the time includes resolving the filter."""
        dataset = dtrees.open_dataset(self.directory / name)
        return self.fit_model(dataset if row_filter is None else dataset.filter(row_filter))

    def ingest_table(self, table: pa.Table, name: str) -> dtrees.Dataset:
        return dtrees.ingest(table, self.directory / name, overwrite=True)

    def write_parquet(self, table: pa.Table, name: str) -> Path:
        path = self.directory / name
        pq.write_table(table, path, row_group_size=_ROW_GROUP_ROWS, use_dictionary=False)
        return path

    def get_small_table(self) -> pa.Table:
        return self.events.take(np.arange(0, len(self.events), round(1 / _SMALL_TABLE_FRACTION)))

    def measure_windows(self) -> None:
        self.ingest_table(self.events, "all")
        all_rows_file = self.write_parquet(self.events, "all.parquet")
        for description, row_filter in _FILTERS.items():
            rows = self.events.filter(row_filter)
            title = f"Fit on {description}: {len(rows):,} of {len(self.events):,} rows"
            self.ingest_table(rows, "selected")
            variants = {
                "a dataset of just those rows": partial(self.fit_dataset, "selected"),
                "Dataset.filter": partial(self.fit_dataset, "all", row_filter),
            }
            self.compare_fits(title, variants)
            variants = {
                "a file of just those rows": partial(
                    self.fit_model, self.write_parquet(rows, "selected.parquet")
                ),
                "filters": partial(
                    self.fit_model, all_rows_file, read_options={"filters": row_filter}
                ),
            }
            self.compare_fits(f"{title}, from Parquet", variants)

    def measure_appends(self) -> None:
        table = self.get_small_table()
        self.ingest_table(table, "fresh")
        bounds = np.searchsorted(table["day"].to_numpy(), np.arange(_N_DAYS + 1))
        days = [table[bounds[day] : bounds[day + 1]] for day in range(_N_DAYS)]
        dataset, start = self.ingest_table(days[0], "appended"), time.perf_counter()
        for rows in days[1:]:
            dataset.append(rows)
        print(f"\n{_N_DAYS - 1} appends: {time.perf_counter() - start:.2f} s")
        shutil.copytree(self.directory / "appended", self.directory / "compacted")
        start = time.perf_counter()
        compacted = dtrees.open_dataset(self.directory / "compacted").compact()
        print(
            f"Compaction of {len(dataset.blocks)} blocks to {len(compacted.blocks)}: "
            f"{time.perf_counter() - start:.2f} s"
        )
        names = ("fresh", "compacted", "appended")
        variants = {name: partial(self.fit_dataset, name) for name in names}
        self.compare_fits(f"Fit on {len(table):,} rows after {_N_DAYS} daily writes", variants)

    def measure_changes(self) -> None:
        from deltalake import DeltaTable, write_deltalake

        self.ingest_table(self.events, "dtrees")
        write_deltalake(self.directory / "deltalake", self.events, partition_by="day")
        root, last_day = self.directory / "changed", _N_DAYS - 1
        last_rows, user = self.events.filter(pc.field("day") == last_day), self.events["user"][0]

        def copy_table(name: str) -> None:
            """Copy with hard links: both libraries write new files, and change no existing one."""
            shutil.rmtree(root, ignore_errors=True)
            shutil.copytree(self.directory / name, root, copy_function=os.link)

        def change_dataset(column: str, value: int, rows: pa.Table | None) -> int:
            dataset, row_filter = dtrees.open_dataset(root), pc.field(column) == value
            if rows is None:
                return len(dataset.delete(row_filter))
            return len(dataset.append(rows, replace=row_filter))

        def change_delta_table(column: str, value: int, rows: pa.Table | None) -> int:
            table, predicate = DeltaTable(root), f'"{column}" = {value}'
            if rows is None:
                table.delete(predicate)
            else:
                write_deltalake(table, rows, mode="overwrite", predicate=predicate)
            # Until a vacuum, the deleted rows stay on disk.
            table.vacuum(retention_hours=0, dry_run=False, enforce_retention_duration=False)
            return table.count()

        changes = {
            "Replace the last day": ("day", last_day, last_rows),
            "Delete the oldest day": ("day", 0, None),
            "Erase a user": ("user", user.as_py(), None),
        }
        for title, arguments in changes.items():
            variants = {
                "deltalake": partial(change_delta_table, *arguments),
                "dtrees": partial(change_dataset, *arguments),
            }
            row_counts = self.compare(f"{title} of {len(self.events):,} rows", variants, copy_table)
            if len(set(row_counts)) > 1:
                raise AssertionError(f"{title}: the row counts differ: {row_counts}.")

    def measure_monitoring(self) -> None:
        dataset = self.ingest_table(self.get_small_table(), "monitored")
        model = self.fit_model(dataset)
        variants: Variants = {
            "predict": partial(model.predict, dataset),
            "check_drift": partial(model.check_drift, dataset),
            "evaluate": partial(model.evaluate, dataset, "y"),
            "evaluate by day": partial(model.evaluate, dataset, "y", by="day"),
            "evaluate by region": partial(model.evaluate, dataset, "y", by="region"),
        }
        for run_variant in variants.values():  # Loads the kernels.
            run_variant()
        self.compare(f"A model of {self.n_trees} trees on {len(dataset):,} rows", variants)

    def measure_splits(self) -> None:
        """Print how much a random split of the flights understates the next month's log loss."""
        from examples.flights import read_flights

        flights, month = self.ingest_table(read_flights(), "flights"), pc.field("month")
        train, test = flights.filter(month <= 5).split(test_size=0.2)
        model = dtrees.GradientBoostingClassifier(n_estimators=100, max_depth=6, learning_rate=0.1)
        model.fit(train, "late", drop="date")
        print("\nLog loss of a model of the flights from January to May")
        for name, rows in (("a random fifth of those", test), ("June", flights.filter(month == 6))):
            print(f"  {name:44}{model.evaluate(rows, 'late')['log_loss']:8.3f}")


def main() -> None:
    sections = ["windows", "appends", "changes", "monitoring", "splits"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the number of rows.")
    parser.add_argument("--trees", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["DTREES_CACHE_SIZE"] = "0"
    events = generate_events(int(_N_ROWS * arguments.scale))
    with tempfile.TemporaryDirectory() as directory:
        benchmark = Benchmark(Path(directory), events, arguments.trees, arguments.repeats)
        benchmark.fit_model(benchmark.ingest_table(benchmark.get_small_table(), "warm-up"))
        for section in arguments.only:
            getattr(benchmark, f"measure_{section}")()


if __name__ == "__main__":
    main()
