"""Adapters for XGBoost and for hessboost, which accepts the same parameters."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from benchmarks.config import (
    LEARNING_RATE,
    MAX_BINS,
    MAX_DEPTH,
    MIN_CHILD_WEIGHT,
    QUANTILE,
    REG_LAMBDA,
)
from benchmarks.datasets import TARGET_COLUMN, LabeledData
from benchmarks.disks import evict_from_page_cache
from benchmarks.libraries.base import LibraryAdapter

_OBJECTIVES = {
    "logistic": "binary:logistic",
    "hinge": "binary:hinge",
    "softmax": "multi:softprob",
    "squared_error": "reg:squarederror",
    "absolute_error": "reg:absoluteerror",
    "huber": "reg:pseudohubererror",
    "quantile": "reg:quantileerror",
    "poisson": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
    "lambdamart": "rank:ndcg",
}


class BaseXGBoostAdapter(LibraryAdapter):
    def save(self, model: Any, path: Path) -> None:
        model.save_model(path)

    def _make_matrix(self, data: LabeledData, reference: Any = None) -> Any:
        raise NotImplementedError

    def _train_booster(self, train: Any, data: LabeledData, eval_data: LabeledData | None) -> Any:
        matrix, parameters = self._make_matrix(data), self._get_parameters()
        if self.config.loss == "softmax":
            parameters["num_class"] = int(data.y.max()) + 1
        return train(
            parameters,
            matrix,
            self.config.n_trees,
            evals=[(self._make_matrix(eval_data, matrix), "eval")] if eval_data else [],
            early_stopping_rounds=self.config.parameters.get("early_stopping_rounds"),
            verbose_eval=False,
        )

    def _get_parameters(self) -> dict[str, Any]:
        overrides = self.config.parameters
        parameters = {
            "objective": _OBJECTIVES[self.config.loss],
            "tree_method": "hist",
            "max_depth": MAX_DEPTH,
            "eta": LEARNING_RATE,
            "lambda": REG_LAMBDA,
            "min_child_weight": MIN_CHILD_WEIGHT,
            "max_bin": MAX_BINS + 1,
            "nthread": self.config.n_threads,
        }
        if self.config.loss == "quantile":
            parameters["quantile_alpha"] = QUANTILE
        if n_leaves := overrides.get("max_leaf_nodes"):
            parameters |= {"grow_policy": "lossguide", "max_leaves": n_leaves, "max_depth": 0}
        shared_names = {"subsample", "sampling_method", "colsample_bynode"}
        parameters |= {key: overrides[key] for key in shared_names & {*overrides}}
        return parameters | self.config.peer_parameters


class XGBoostAdapter(BaseXGBoostAdapter):
    module = "xgboost"

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        import xgboost

        return self._train_booster(xgboost.train, data, eval_data)

    def fit_on_dask(self, X: Any, y: Any, client: Any) -> Any:
        from xgboost import collective, dask

        matrix = dask.DaskQuantileDMatrix(client, X, y, max_bin=MAX_BINS + 1)
        loopback = collective.Config(tracker_host_ip="127.0.0.1")
        parameters, n_trees = self._get_parameters() | {"nthread": 1}, self.config.n_trees
        return dask.train(client, parameters, matrix, n_trees, coll_cfg=loopback)["booster"]

    def fit_out_of_core(self, directory: Path, client: None) -> Any:
        import xgboost

        config, scratch, files = self.config, self.scratch, sorted(directory.iterdir())

        class ParquetIterator(xgboost.DataIter):
            def reset(self) -> None:
                self.batches = (
                    batch for file in files for batch in pq.ParquetFile(file).iter_batches(10**6)
                )

            def next(self, input_data: Any) -> bool:
                batch = next(self.batches, None)
                if batch is not None:
                    X = batch.drop_columns(TARGET_COLUMN).to_tensor().to_numpy()
                    input_data(data=X, label=batch[TARGET_COLUMN].to_numpy())
                return batch is not None

        class EvictionCallback(xgboost.callback.TrainingCallback):
            def before_iteration(self, *_: Any) -> bool:
                evict_from_page_cache(scratch)
                return False

        batches = ParquetIterator(cache_prefix=str(scratch / "pages"), on_host=False)
        batches.reset()
        matrix = xgboost.ExtMemQuantileDMatrix(batches, max_bin=MAX_BINS + 1)
        callbacks = [EvictionCallback()] if config.is_cache_cold else []
        return xgboost.train(self._get_parameters(), matrix, config.n_trees, callbacks=callbacks)

    def predict(self, model: Any, X: Any) -> np.ndarray:
        return model.inplace_predict(X)

    def compute_shap_values(self, model: Any, X: np.ndarray) -> object:
        import xgboost

        return model.predict(xgboost.DMatrix(X), pred_contribs=True)

    def load(self, path: Path) -> Any:
        import xgboost

        return xgboost.Booster(model_file=path)

    def _make_matrix(self, data: LabeledData, reference: Any = None) -> Any:
        import xgboost

        options = {"max_bin": MAX_BINS + 1, "ref": reference, "enable_categorical": True}
        return xgboost.QuantileDMatrix(data.X, **_get_matrix_arguments(data), **options)


class HessboostAdapter(BaseXGBoostAdapter):
    module = "hessboost"

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        import hessboost

        return self._train_booster(hessboost.train, data, eval_data)

    def predict(self, model: Any, X: Any) -> np.ndarray:
        return model.predict(X)

    def predict_row(self, model: Any, row: np.ndarray) -> Any:
        return model.predict_row(row[0])

    def compute_shap_values(self, model: Any, X: np.ndarray) -> object:
        return model.predict(X, pred_contribs=True)

    def load(self, path: Path) -> Any:
        import hessboost

        return hessboost.Booster(model_file=path)

    def _make_matrix(self, data: LabeledData, reference: Any = None) -> Any:
        import hessboost

        return hessboost.DMatrix(data.X, **_get_matrix_arguments(data))


def _get_matrix_arguments(data: LabeledData) -> dict[str, Any]:
    arguments = {"label": data.y, "weight": data.weights, "qid": data.query_ids}
    if data.categorical_columns:
        arguments["feature_types"] = [
            "c" if column in data.categorical_columns else "q" for column in range(data.X.shape[1])
        ]
    return arguments
