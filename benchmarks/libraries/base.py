"""The adapter interface, with default implementations for scikit-learn-style models."""

import importlib.util
import pickle
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import LabeledData, read_file, read_libsvm, split_target

_SCRIPT = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1])).fit_and_save(*sys.argv[2:])"


class LibraryAdapter:
    """Runs benchmark jobs with one library.

    Some jobs also call `fit_on_dask`, `fit_out_of_core`, `compute_shap_values`, `load` or
    `ingest`. A subclass defines those that its cells need.
    """

    #: The library's import name.
    module: str
    #: Whether the summary may compare dtrees with it. False if it is measured only for context.
    is_peer = True

    def __init__(self, config: BenchmarkConfig, scratch: Path) -> None:
        self.config = config
        self.scratch = scratch

    @classmethod
    def is_installed(cls) -> bool:
        return importlib.util.find_spec(cls.module) is not None

    def fit(self, data: LabeledData, eval_data: LabeledData | None = None) -> Any:
        """Return a model fitted on `data`, with early stopping on `eval_data` if it is set."""
        raise NotImplementedError

    def read_file(self, path: Path) -> LabeledData:
        if path.suffix == ".libsvm":
            return read_libsvm(path)
        table, y, *_ = split_target(read_file(path))
        return LabeledData(table.to_pandas(), y)

    def fit_from_file(self, path: Path) -> Any:
        return self.fit(self.read_file(path))

    def make_training_command(self, data_path: Path, model_path: Path) -> list[str | Path]:
        return [sys.executable, "-c", _SCRIPT, pickle.dumps(self).hex(), data_path, model_path]

    def fit_and_save(self, data_path: str, model_path: str) -> None:
        self.save(self.fit_from_file(Path(data_path)), Path(model_path))

    def predict(self, model: Any, X: Any) -> np.ndarray:
        """Return the input of `compute_error`. For a binary target, that is P(y = 1)."""
        if not self.config.is_classification or self.config.loss == "hinge":
            return model.predict(X)
        probabilities = model.predict_proba(X)
        return probabilities[:, 1] if self.config.target_type == "binary" else probabilities

    def predict_from_file(self, model: Any, path: Path) -> np.ndarray:
        return self.predict(model, self.read_file(path).X)

    def predict_row(self, model: Any, row: np.ndarray) -> Any:
        """Predict one `row` of shape (1, n_features)."""
        return self.predict(model, row)

    def evaluate(self, model: Any, data: LabeledData) -> object:
        from sklearn import metrics

        probabilities = self.predict(model, data.X)
        scorers = (metrics.roc_auc_score, metrics.average_precision_score, metrics.log_loss)
        confusion = metrics.confusion_matrix(data.y, probabilities > 0.5)
        return confusion, [scorer(data.y, probabilities) for scorer in scorers]

    def save(self, model: Any, path: Path) -> None:
        path.write_bytes(pickle.dumps(model))
