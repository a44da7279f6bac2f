"""Compare random forests with scikit-learn's: `python -m benchmarks.forest_accuracy DIRECTORY`.

DIRECTORY contains real tables, as for `benchmarks.accuracy`. Each seed determines the row sample,
the train/test split and the trees. The error is the misclassification rate, or 1 - R².
scikit-learn receives categorical columns as integer codes.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble
from sklearn.model_selection import train_test_split

import dtrees
from benchmarks.accuracy import encode_categories, read_table

LIBRARIES = {"dtrees": dtrees, "scikit-learn": ensemble}
_DATE_PATTERN = r"\d{4}-\d\d-\d\d"


def _find_date_columns(X: pd.DataFrame) -> list[str]:
    """Return the categorical columns whose labels are ISO dates.

    Their codes are in chronological order. Both libraries receive the codes, so that scikit-learn
    is not the only one that can use this order.
    """
    categories = {name: X[name].cat.categories for name in X.select_dtypes("category")}
    return [
        name for name, labels in categories.items() if labels.str.fullmatch(_DATE_PATTERN).all()
    ]


def fit_and_score(
    library: str, X: pd.DataFrame, y: np.ndarray, **parameters: Any
) -> dict[str, float]:
    if library == "scikit-learn":
        X = encode_categories(X, list(X.select_dtypes("category")))
    X, X_test, y, y_test = train_test_split(
        X, y, test_size=0.25, random_state=parameters["random_state"]
    )
    task = "Regressor" if y.dtype.kind == "f" else "Classifier"
    model_class = getattr(LIBRARIES[library], f"RandomForest{task}")
    model = model_class(oob_score=True, n_jobs=1, **parameters).fit(X, y)
    return {"held out": 1 - model.score(X_test, y_test), "out of bag": 1 - model.oob_score_}


def format_report(records: pd.DataFrame) -> str:
    """Average the errors over seeds, and add the paired difference with its standard error."""
    errors = records.pivot(index=["table", "seed"], columns="library")
    differences = errors["held out", "dtrees"] - errors["held out", "scikit-learn"]
    means, by_table = errors.groupby("table").mean(), differences.groupby("table")
    rows = [["table", *map(", ".join, means), "held-out difference"]]
    rows.append(["---"] * len(rows[0]))
    for name, row in means.iterrows():
        difference = f"{by_table.mean()[name]:+.4f} ± {by_table.sem()[name]:.4f}"
        rows.append([str(name), *map("{:.4f}".format, row), difference])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=50_000, help="maximum sample size per table")
    arguments = parser.parse_args()
    records = []
    for spec in json.loads((arguments.directory / "index.json").read_text()):
        X, y = read_table(arguments.directory, spec)
        X = encode_categories(X, _find_date_columns(X))
        for seed in range(arguments.seeds):
            indices = np.random.default_rng(seed).permutation(len(y))[: arguments.rows]
            for library in LIBRARIES:
                errors = fit_and_score(
                    library,
                    X.iloc[indices],
                    y[indices],
                    n_estimators=arguments.trees,
                    random_state=seed,
                )
                records.append({"table": spec["name"], "seed": seed, "library": library} | errors)
    print(format_report(pd.DataFrame(records)))


if __name__ == "__main__":
    main()
