"""Adapters for LightGBM, with floating-point and with quantized gradients."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.config import (
    LEARNING_RATE,
    MAX_BINS,
    MAX_DEPTH,
    MIN_CHILD_WEIGHT,
    QUANTILE,
    REG_LAMBDA,
)
from benchmarks.datasets import LabeledData
from benchmarks.libraries.base import LibraryAdapter

_OBJECTIVES = {
    "logistic": "binary",
    "softmax": "multiclass",
    "squared_error": "l2",
    "absolute_error": "l1",
    "lambdamart": "lambdarank",
}


class LightGBMAdapter(LibraryAdapter):
    module = "lightgbm"
    is_quantized = False

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        import lightgbm

        parameters = self._get_parameters() | {"num_threads": self.config.n_threads}
        if self.config.loss == "softmax":
            parameters["num_class"] = int(data.y.max()) + 1
        group_sizes = None if data.query_ids is None else np.bincount(data.query_ids)
        train_set = lightgbm.Dataset(
            data.X,
            data.y,
            weight=data.weights,
            group=group_sizes,
            categorical_feature=list(data.categorical_columns) or "auto",
        )
        valid_sets = [train_set.create_valid(eval_data.X, eval_data.y)] if eval_data else []
        return lightgbm.train(parameters, train_set, self.config.n_trees, valid_sets)

    def fit_on_dask(self, X: Any, y: Any, client: Any) -> Any:
        from lightgbm import DaskLGBMClassifier

        n_trees = self.config.n_trees
        model = DaskLGBMClassifier(client=client, n_estimators=n_trees, **self._get_parameters())
        return model.fit(X, y).booster_

    def predict(self, model: Any, X: Any) -> np.ndarray:
        return model.predict(X, num_threads=self.config.n_threads)

    def save(self, model: Any, path: Path) -> None:
        model.save_model(path)

    def load(self, path: Path) -> Any:
        import lightgbm

        return lightgbm.Booster(model_file=path)

    def _get_parameters(self) -> dict[str, Any]:
        loss, overrides = self.config.loss, self.config.parameters
        parameters = {
            "objective": _OBJECTIVES.get(loss, loss),
            "max_depth": MAX_DEPTH,
            "num_leaves": 2**MAX_DEPTH,
            "learning_rate": LEARNING_RATE,
            "reg_lambda": REG_LAMBDA,
            "min_child_weight": MIN_CHILD_WEIGHT,
            "min_child_samples": 1,
            "max_bin": MAX_BINS,
            "use_quantized_grad": self.is_quantized,
            "verbose": -1,
        }
        if loss == "quantile":
            parameters["alpha"] = QUANTILE
        if n_leaves := overrides.get("max_leaf_nodes"):
            parameters |= {"num_leaves": n_leaves, "max_depth": -1}
        if overrides.get("sampling_method") == "gradient_based":
            rate = overrides["subsample"] / 2
            return parameters | {
                "data_sample_strategy": "goss",
                "top_rate": rate,
                "other_rate": rate,
            }
        if "subsample" in overrides:
            parameters["subsample_freq"] = 1
        shared_names = {"subsample", "colsample_bynode", "early_stopping_rounds"}
        parameters |= {key: overrides[key] for key in shared_names & {*overrides}}
        return parameters | self.config.peer_parameters


class QuantizedLightGBMAdapter(LightGBMAdapter):
    is_quantized = True
