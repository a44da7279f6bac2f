"""Adapters for oneDAL, CatBoost and scikit-learn, and for PyArrow as the baseline of ingest."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.feather

from benchmarks.config import LEARNING_RATE, MAX_BINS, MAX_DEPTH, MIN_CHILD_WEIGHT, REG_LAMBDA
from benchmarks.datasets import LabeledData, read_file
from benchmarks.libraries.base import LibraryAdapter

#: Approximates `min_child_weight` as a row count: the logistic hessian is at most 0.25 per row.
_MIN_CHILD_ROWS = round(4 * MIN_CHILD_WEIGHT)


class OneDalAdapter(LibraryAdapter):
    module = "daal4py"

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        import daal4py

        daal4py.daalinit(self.config.n_threads)
        training = daal4py.gbt_classification_training(
            nClasses=2,
            fptype="float",
            splitMethod="inexact",
            maxIterations=self.config.n_trees,
            maxTreeDepth=MAX_DEPTH,
            shrinkage=LEARNING_RATE,
            lambda_=REG_LAMBDA,
            maxBins=MAX_BINS + 1,
            minObservationsInLeafNode=_MIN_CHILD_ROWS,
        )
        return training.compute(data.X, data.y.astype(np.float32)[:, None]).model

    def predict(self, model: Any, X: np.ndarray) -> np.ndarray:
        import daal4py

        prediction = daal4py.gbt_classification_prediction(
            nClasses=2, fptype="float", resultsToEvaluate="computeClassProbabilities"
        )
        return prediction.compute(X, model).probabilities[:, 1]


class CatBoostAdapter(LibraryAdapter):
    """Uses CatBoost's default symmetric trees, its fastest growth policy."""

    module = "catboost"

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        from catboost import CatBoostClassifier

        subsample = self.config.parameters.get("subsample")
        return CatBoostClassifier(
            iterations=self.config.n_trees,
            depth=MAX_DEPTH,
            learning_rate=LEARNING_RATE,
            l2_leaf_reg=REG_LAMBDA,
            border_count=MAX_BINS - 1,
            bootstrap_type="MVS" if subsample else "No",
            subsample=subsample,
            random_strength=0,
            leaf_estimation_iterations=1,
            thread_count=self.config.n_threads,
            verbose=False,
            allow_writing_files=False,
        ).fit(data.X, data.y)

    def predict(self, model: Any, X: np.ndarray) -> np.ndarray:
        return model.predict_proba(X, thread_count=self.config.n_threads)[:, 1]


class ScikitLearnAdapter(LibraryAdapter):
    """Trees, forests, bagging and AdaBoost with default parameters, which match dtrees's."""

    module = "sklearn"

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        config = self.config
        submodule = "tree" if config.estimator == "DecisionTree" else "ensemble"
        name = config.estimator + ("Classifier" if config.is_classification else "Regressor")
        model = getattr(import_module(f"{self.module}.{submodule}"), name)(random_state=0)
        parameters = {"n_estimators": config.n_trees, "n_jobs": config.n_threads}
        model.set_params(**{key: parameters[key] for key in parameters.keys() & model.get_params()})
        return model.fit(data.X, data.y)

    def fit_on_dask(self, X: Any, y: Any, client: Any) -> Any:
        """Gather the rows and fit on threads, which use the same cores as the idle workers."""
        return self.fit(LabeledData(*client.compute([X, y], sync=True)))


class IntelexAdapter(ScikitLearnAdapter):
    module = "sklearnex"


class PyArrowAdapter(LibraryAdapter):
    """Converts a file to LZ4-compressed Feather, without sharding or checksums."""

    module = "pyarrow"

    def ingest(self, path: Path, output_path: Path) -> None:
        pyarrow.feather.write_feather(read_file(path), output_path, compression="lz4")


class FlushingPyArrowAdapter(PyArrowAdapter):
    """Also waits until the file is on disk, as `dtrees.ingest` does."""

    is_peer = False

    def ingest(self, path: Path, output_path: Path) -> None:
        super().ingest(path, output_path)
        with output_path.open("r+b") as file:
            os.fsync(file)


class ReadOnlyPyArrowAdapter(PyArrowAdapter):
    is_peer = False

    def ingest(self, path: Path, output_path: Path) -> None:
        read_file(path)
