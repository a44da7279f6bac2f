"""Generate synthetic ad-click data as Parquet files, for the other examples."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ROWS_PER_FILE = 250_000
SITES = [f"site {index}" for index in range(20)]


def make_clicks(n_rows: int, seed: int, sites: list[str] = SITES) -> pa.Table:
    rng = np.random.default_rng(seed)
    signals = rng.standard_normal((20, n_rows), np.float32)
    site_codes = rng.integers(len(sites), size=n_rows)
    is_phone = rng.random(n_rows) < 0.6
    logit = signals[0] + signals[1] * signals[2] + site_codes % 3 - is_phone - 1
    return pa.table(
        {
            "id": seed * ROWS_PER_FILE + np.arange(n_rows),
            "site": pa.array(sites).take(site_codes),
            "device": np.where(is_phone, "phone", "desktop"),
            **{f"signal_{index}": signal for index, signal in enumerate(signals)},
            "clicked": logit + rng.logistic(size=n_rows) > 0,
        }
    )


def write_clicks(directory: Path, n_rows: int, first_seed: int = 0) -> Path:
    """Write `n_rows` rows to a new `directory` one file at a time, which bounds memory use."""
    directory.mkdir()
    for seed, start in enumerate(range(0, n_rows, ROWS_PER_FILE), first_seed):
        table = make_clicks(min(ROWS_PER_FILE, n_rows - start), seed)
        pq.write_table(table, directory / f"{seed:05}.parquet")
    return directory
