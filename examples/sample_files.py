"""Write the synthetic files that the snippets in docs/ read, to the current directory."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import dump_svmlight_file


def make_events(n_rows: int, rng: np.random.Generator) -> pd.DataFrame:
    site = rng.choice(["games", "news", "shop", "sport"], n_rows)
    price, age = rng.uniform(1, 100, n_rows).round(2), rng.integers(18, 80, n_rows)
    logit = 1 + 2 * (site == "shop") - price / 25 + (age < 30)
    return pd.DataFrame(
        {
            "user_id": rng.integers(n_rows // 4, size=n_rows),
            "site": site,
            "price": price,
            "age": age,
            "clicked": logit + rng.logistic(size=n_rows) > 0,
        }
    )


def write_ranking_file(path: str, n_rows: int, rng: np.random.Generator) -> None:
    X = rng.normal(size=(n_rows, 4))
    relevance = np.clip(X[:, 0] + rng.normal(size=n_rows), 0, 3).round()
    dump_svmlight_file(X, relevance, path, query_id=np.arange(n_rows) // 10)


def main(n_rows: int = 10_000) -> None:
    """Write `n_rows` rows to each file."""
    rng = np.random.default_rng(0)
    Path("events").mkdir(exist_ok=True)
    for path in ("events/monday.parquet", "events/tuesday.parquet", "test.parquet"):
        make_events(n_rows, rng).to_parquet(path)
    make_events(n_rows, rng).to_csv("today.csv", index=False)
    make_events(n_rows, rng).drop(columns="clicked").to_csv("new.csv", index=False)
    sales = make_events(n_rows, rng)[["site", "price"]].rename(columns={"price": "amount"})
    sales.to_csv("sales.csv", sep=";", decimal=",", index=False)
    for path in ("train.svm", "valid.svm", "test.svm"):
        write_ranking_file(path, n_rows, rng)
    days = pd.date_range("2024-03-01", "2024-03-31").date
    history = make_events(n_rows, rng).assign(day=np.sort(rng.choice(days, n_rows)))
    history.to_parquet("march.parquet")
    make_events(n_rows, rng).assign(day=days[-1]).to_csv("march-31.csv", index=False)


if __name__ == "__main__":
    main()
