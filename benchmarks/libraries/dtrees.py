"""The adapter for dtrees."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.config import LEARNING_RATE, MAX_BINS, MAX_DEPTH, MIN_CHILD_WEIGHT, REG_LAMBDA
from benchmarks.datasets import TARGET_COLUMN, LabeledData
from benchmarks.disks import evict_from_page_cache
from benchmarks.libraries.base import LibraryAdapter

_BOOSTING_PARAMETERS = {
    "max_depth": MAX_DEPTH,
    "learning_rate": LEARNING_RATE,
    "reg_lambda": REG_LAMBDA,
    "min_child_weight": MIN_CHILD_WEIGHT,
    "max_bins": MAX_BINS,
    "split_sample_size": None,
}


class DtreesAdapter(LibraryAdapter):
    module = "dtrees"
    is_peer = False

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        options: dict[str, Any] = {"eval_set": eval_data[:2]} if eval_data else {}
        options |= {} if data.query_ids is None else {"group": data.query_ids}
        return self._make_estimator().fit(data.X, data.y, data.weights, **options)

    def fit_on_dask(self, X: Any, y: Any, client: Any) -> Any:
        return self._make_estimator().set_params(n_jobs=None).fit(X, y, client=client)

    def fit_from_file(self, path: Path) -> Any:
        target = "label" if path.suffix == ".libsvm" else TARGET_COLUMN
        return self._make_estimator().fit(path, target)

    def fit_out_of_core(self, directory: Path, client: Any) -> Any:
        if client is None:
            return self.fit_from_file(directory)
        return self.fit_on_dask(directory, TARGET_COLUMN, client)

    def make_training_command(self, data_path: Path, model_path: Path) -> list[str | Path]:
        program = Path(sys.executable).with_name("dtrees")
        flags = [f"--set={name}={value}" for name, value in self._get_parameters().items()]
        return [program, "train", data_path, "--out", model_path, "--target", TARGET_COLUMN, *flags]

    def predict_from_file(self, model: Any, path: Path) -> np.ndarray:
        return self.predict(model, path)

    def predict_row(self, model: Any, row: np.ndarray) -> Any:
        return model.predict_proba(row)

    def evaluate(self, model: Any, data: LabeledData) -> object:
        return model.evaluate(data.X, data.y)

    def compute_shap_values(self, model: Any, X: np.ndarray) -> object:
        return model.shap_values(X)

    def save(self, model: Any, path: Path) -> None:
        model.save(path)

    def load(self, path: Path) -> Any:
        import dtrees

        return dtrees.load(path)

    def ingest(self, path: Path, output_path: Path) -> None:
        import dtrees

        dtrees.ingest(path, output_path)

    def _make_estimator(self) -> Any:
        import dtrees

        config = self.config
        suffix = "Classifier" if config.is_classification else "Regressor"
        suffix = "Ranker" if config.target_type == "relevance" else suffix
        return getattr(dtrees, config.estimator + suffix)(
            memory_budget=config.memory_budget,
            **{"callbacks": [lambda _: evict_from_page_cache(self.scratch)]}
            if config.is_cache_cold
            else {},
            scratch=[self.scratch / f"disk{disk}" for disk in range(config.n_disks)],
            **self._get_parameters(),
        )

    def _get_parameters(self) -> dict[str, Any]:
        config = self.config
        parameters = {"n_jobs": config.n_threads}
        if config.estimator != "DecisionTree":
            parameters["n_estimators"] = config.n_trees
        boosting = _BOOSTING_PARAMETERS if config.estimator == "GradientBoosting" else {}
        return parameters | boosting | config.parameters
