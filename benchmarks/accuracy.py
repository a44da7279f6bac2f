"""Test loss with default parameters on real tables: `python -m benchmarks.accuracy DIRECTORY`.

DIRECTORY contains Parquet files and an index.json with one spec per file: its "name", "task",
"target", "exposure" (a column to drop) and "integer_coded_categoricals". Every library runs on
one thread, so that CPU times are comparable. Results are appended to the --results file. A later
run reuses the peers' results and repeats those of dtrees.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits


def _prepare_dtrees(is_classification: bool, X: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
    from dtrees import GradientBoostingClassifier, GradientBoostingRegressor

    model_class = GradientBoostingClassifier if is_classification else GradientBoostingRegressor
    return model_class(n_jobs=1), X


def _prepare_xgboost(is_classification: bool, X: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
    from xgboost import XGBClassifier, XGBRegressor

    model_class = XGBClassifier if is_classification else XGBRegressor
    return model_class(n_jobs=1, enable_categorical=True), X


def _prepare_lightgbm(is_classification: bool, X: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
    from lightgbm import LGBMClassifier, LGBMRegressor

    model = (LGBMClassifier if is_classification else LGBMRegressor)(n_jobs=1, verbose=-1)
    return model, X.set_axis([f"x{index}" for index in range(X.shape[1])], axis=1)


def _prepare_catboost(is_classification: bool, X: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
    from catboost import CatBoostClassifier, CatBoostRegressor

    columns = X.select_dtypes("category").columns.tolist()
    model_class = CatBoostClassifier if is_classification else CatBoostRegressor
    model = model_class(thread_count=1, verbose=0, allow_writing_files=False, cat_features=columns)
    return model, encode_categories(X, columns)


def _prepare_scikit_learn(is_classification: bool, X: pd.DataFrame) -> tuple[Any, pd.DataFrame]:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    model_class = (
        HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    )
    # scikit-learn rejects categorical features with more than 255 categories.
    high_cardinality = [name for name in X.select_dtypes("category") if X[name].nunique() > 255]
    return model_class(random_state=0), encode_categories(X, high_cardinality)


#: Each function returns an unfitted model, and X in the encoding that the model requires.
LIBRARIES = {
    "dtrees": _prepare_dtrees,
    "XGBoost": _prepare_xgboost,
    "LightGBM": _prepare_lightgbm,
    "scikit-learn": _prepare_scikit_learn,
    "CatBoost": _prepare_catboost,
}


def encode_categories(X: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """Return X with the categorical `columns` replaced by their integer codes."""
    return X.assign(**{name: X[name].cat.codes for name in columns})


def read_table(directory: Path, spec: dict[str, Any]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the features and the target: float values, or class indices for classification."""
    X = pd.read_parquet(directory / f"{spec['name']}.parquet")
    y = X.pop(spec["target"])
    X = X.drop(columns=[spec["exposure"]] if spec["exposure"] else [])
    for name in X:
        if pd.api.types.is_datetime64_any_dtype(X[name]):
            X[name] = X[name].astype("int64")
        elif name in spec["integer_coded_categoricals"] or X[name].dtype.kind == "O":
            X[name] = X[name].astype("str").astype("category")
    is_regression = spec["task"] not in ("binary", "multiclass")
    return X, y.to_numpy(float) if is_regression else pd.factorize(y, sort=True)[0]


def fit_and_score(model: Any, X: pd.DataFrame, y: np.ndarray, seed: int) -> dict[str, float]:
    """Return the test loss, the loss of the best constant prediction, and the fit's CPU time."""
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=seed)
    with threadpool_limits(1):
        start_time = time.process_time()
        model.fit(X, y)
        seconds = time.process_time() - start_time
        if y.dtype.kind == "f":
            loss = root_mean_squared_error(y_test, model.predict(X_test))
            constant_loss = root_mean_squared_error(y_test, np.full(len(y_test), y.mean()))
        else:
            priors, labels = np.bincount(y) / len(y), np.unique(y)
            loss = log_loss(y_test, model.predict_proba(X_test), labels=labels)
            constant_loss = log_loss(y_test, np.tile(priors, (len(y_test), 1)), labels=labels)
    return {"loss": loss, "constant": constant_loss, "seconds": seconds}


def format_report(records: pd.DataFrame) -> str:
    """Average each table's losses over the splits that all of its libraries have completed."""
    records = records.drop_duplicates(["library", "table", "split"], keep="last")
    libraries = [name for name in LIBRARIES if name in set(records["library"])]
    n_libraries = records.groupby("table")["library"].transform("nunique")
    records = records[records.groupby(["table", "split"])["loss"].transform("size") == n_libraries]
    losses, seconds = (
        records.pivot_table(value, "table", "library")[libraries] for value in ("loss", "seconds")
    )
    losses["constant"] = records.groupby("table")["constant"].mean()
    n_splits = records.groupby("table")["split"].nunique()
    loss_ratios = np.exp(np.log(losses.div(losses["dtrees"], axis=0)).mean())
    rows = [["table", "splits", *losses], ["---"] * (2 + losses.shape[1])]
    rows += [[name, n_splits[name], *map("{:.5g}".format, row)] for name, row in losses.iterrows()]
    rows.append(["geometric mean, relative to dtrees", "", *map("{:.3f}".format, loss_ratios)])
    totals = map("{:.0f}".format, seconds.dropna().sum())
    rows.append(["CPU seconds, on the tables common to all", "", *totals, ""])
    best_peer_ratios = losses["dtrees"] / losses[libraries].drop(columns="dtrees").min(axis=1)
    behind_tables = best_peer_ratios[best_peer_ratios > 1.03].sub(1).map("{:+.1%}".format)
    table = "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows).replace(" nan ", " ")
    return f"{table}\n\nOver 3% behind the best peer: {behind_tables.to_dict()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--results", type=Path, default=Path("accuracy.jsonl"))
    arguments = parser.parse_args()
    arguments.results.touch()
    records = map(json.loads, arguments.results.read_text().splitlines())
    completed = {(record["library"], record["table"], record["split"]) for record in records}
    specs = json.loads((arguments.directory / "index.json").read_text())
    for split in range(3):
        for spec in specs:
            X, y = read_table(arguments.directory, spec)
            for library in arguments.libraries:
                key = {"library": library, "table": spec["name"], "split": split}
                if library == "dtrees" or tuple(key.values()) not in completed:
                    result = fit_and_score(*LIBRARIES[library](y.dtype.kind != "f", X), y, split)
                    with arguments.results.open("a") as file:
                        print(json.dumps(key | result), file=file)
    print(format_report(pd.read_json(arguments.results, lines=True)))


if __name__ == "__main__":
    main()
