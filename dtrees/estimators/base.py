"""The base class of all estimators: common parameters, fitted state, saving and loading."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

import dtrees
from dtrees.binning.bin_mapper import DEFAULT_MAX_CATEGORIES, BinMapper
from dtrees.data.blocks import BlockTable
from dtrees.data.inputs import FitInput, open_inputs
from dtrees.data.matrix import ClientLike, InputData, is_in_memory
from dtrees.data.metadata_columns import parse_column_names
from dtrees.data.partitions import Resources
from dtrees.data.validation import MISSING_TARGET_MESSAGE
from dtrees.display.fit_report import FitReport
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.fit_recorder import FitRecorder
from dtrees.estimators.parameter_validation import (
    Constraint,
    is_integer,
    make_initial_features,
    update_category_order,
)
from dtrees.inference.outputs import MarginFunction, check_margin_count, is_base_margin_array
from dtrees.inference.prediction import RowMapper
from dtrees.model import serialization
from dtrees.model.ensemble import Ensemble
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import get_physical_type, is_text, parse_arrow_type
from dtrees.training.job import JobRunner
from dtrees_cluster.events import observe_events
from dtrees_storage.progress import show_task_progress
from dtrees_storage.resources import resolve_thread_count
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.temporary import ScratchPaths
from dtrees_storage.urls import redact_secrets

type PathLike = str | os.PathLike[str]
type ReadOptionsLike = ReadOptions | Mapping[str, Any] | None
type ColumnNames = Sequence[str] | str
#: A value for each row, or the names of the columns of X that contain the values.
type ColumnLike = ArrayLike | ColumnNames | None
#: Parameters that do not affect the model. They are not saved, so that equal models produce
#: identical files.
_EXECUTION_PARAMETERS = {"n_jobs", "memory_budget", "scratch", "verbose", "callbacks", "warm_start"}


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class TreeEstimator(BaseEstimator):
    """Base class of all estimators. It is a dataclass, so `__init__` only stores the parameters.

    Parameters
    ----------
    max_bins : int
        The maximum number of bins for a numeric feature, from 2 to 65,535, excluding the bin for
        missing values. Splits are exact for a feature with at most `max_bins` distinct values.
        With more than 1,024 features, a feature that is mostly zero or missing gets fewer bins.
    max_categories : int or "auto"
        The maximum number of categories of a feature, up to 1,000,000 with target statistics and
        65,535 without. The most frequent are kept, and the others are treated as missing. `"auto"`
        is 65,535 with target statistics, and otherwise 8,191.
    categorical_features : str, list or None
        Additional features to treat as categorical: names, indices, or a boolean mask.
    random_state : int, RandomState or None
        The random seed. With `None` or a `RandomState`, each fit draws a new seed.
    n_jobs : int or None
        The number of threads. `None` and -1 use all the cores that the CPU affinity, the cgroup
        quota and joblib allow, and -2 uses all but one. On a cluster, a positive value sets the
        number of training threads on each worker.
    memory_budget : int, str or None
        The maximum increase in each process's memory usage, in bytes or as a string such as
        `"2GB"`.
    scratch : path-like, list of path-like or None
        A directory, or a list with one directory per disk, for temporary files.
    verbose : bool, int or None
        Whether to show progress. `None` shows it only on a terminal or in a notebook, `True`
        always, and `False` never.

    Attributes
    ----------
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the features, if the input had names.
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each feature's fraction of the total gain.
    ensemble_ : Ensemble
        The features, trees and training distributions, as in the model file.
    fit_report_ : FitReport or None
        The last fit's time by phase, its bytes paged and sent, and each worker's waiting time. It
        is None after loading or unpickling, so that equal models are stored as equal bytes.
    """

    max_bins: int = 255
    max_categories: int | Literal["auto"] = "auto"
    categorical_features: str | Sequence[str | int | bool] | None = None
    random_state: int | np.random.RandomState | None = 0
    n_jobs: int | None = None
    memory_budget: int | str | None = None
    scratch: ScratchPaths = None
    verbose: bool | int | None = None

    _constraints: ClassVar[Mapping[str, Constraint]]
    #: "classification", "regression" or "ranking".
    _task: ClassVar[str]
    _supports_multi_output: ClassVar[bool] = False

    @classmethod
    @functools.cache
    def _get_param_names(cls) -> list[str]:
        """Return the parameter names. Cached, because `get_params` calls this method every time."""
        return super()._get_param_names()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.input_tags.string = True
        tags.target_tags.multi_output = self._supports_multi_output
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Serialize `ensemble_` to model file bytes: pickle, joblib and skops all support bytes."""
        state = dict(super().__getstate__())
        state.pop("fit_report_", None)
        if "ensemble_" in state:
            state["ensemble_"] = serialization.to_bytes(state["ensemble_"])
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if isinstance(state.get("ensemble_"), bytes):
            self.ensemble_ = serialization.from_bytes(state["ensemble_"])
        if "ensemble_" in state:
            self.fit_report_: FitReport | None = None

    def save(self, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> None:
        """Write the model atomically, in the format that `dtrees.load` reads."""
        serialization.save_model(self._model, path, storage_options)

    def export(
        self, path: PathLike, format: str, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Write the model in another library's format.

        For input that is converted to float32, each row reaches the same leaves in the exported
        model as in this model.

        Parameters
        ----------
        format : {"xgboost", "onnx"}
            XGBoost's JSON model format, or ONNX.

        Raises
        ------
        ValueError
            If the format cannot represent the model. The message names the column.
        """
        from dtrees.export import export_model

        export_model(self._get_additive_model("An export"), path, format, storage_options)

    def _get_additive_model(self, operation: str) -> Ensemble:
        """Return the model if it is a sum of trees. `operation` is used in the error message."""
        if not self._model.metadata.get("is_additive", True):
            raise ValueError(
                f"{operation} requires a model that sums its trees, but {type(self).__name__} "
                "takes their weighted median. Use gradient boosting or a forest."
            )
        return self._model

    @property
    def _model(self) -> Ensemble:
        """The fitted ensemble. Raises NotFittedError before `fit`."""
        self._check_fitted()
        return self.ensemble_

    def _check_fitted(self) -> None:
        if "ensemble_" not in self.__dict__:  # check_is_fitted is slower than predicting one row.
            check_is_fitted(self, "ensemble_")

    @property
    def _margin_function(self) -> MarginFunction:
        """The function that computes margins from a feature matrix.

        Workers unpickle the function, so its module must not import scikit-learn.
        """
        return Ensemble.predict_margins

    @property
    def _labels(self) -> pa.Array | None:
        """The class labels as an Arrow array, or None if the model is not a classifier."""
        encoded_labels = self._model.metadata["classes"]
        return encoded_labels and _decode_labels(encoded_labels)

    @property
    def _output_names(self) -> list[Any] | None:
        """The class labels or target indices, or None if the model has one output."""
        if self._model.n_outputs == 1:
            return None
        labels = self._labels
        return list(range(self._model.n_outputs)) if labels is None else labels.to_pylist()

    @property
    def _n_threads(self) -> int:
        return resolve_thread_count(self.n_jobs)

    def _get_batch_thread_count(self, X: InputData) -> int:
        """Return the thread count for one batch of `X`.

        The count is 1 for files, datasets and Dask collections, whose partitions run in parallel.
        """
        return self._n_threads if is_in_memory(X) else 1

    def _resolve_seed(self) -> int:
        if is_integer(self.random_state):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    @property
    def _max_counted_categories(self) -> int:
        """The most categories of a feature whose histogram has a count for each class."""
        return DEFAULT_MAX_CATEGORIES if self.max_categories == "auto" else self.max_categories

    @contextlib.contextmanager
    def _open_inputs(
        self,
        inputs: Sequence[FitInput],
        client: ClientLike,
        read_options: ReadOptionsLike,
        model: Ensemble | None = None,
    ) -> Iterator[JobRunner]:
        """Open `inputs` with the schema of `model`, or of the first input if `model` is None."""
        n_threads = self._n_threads
        with open_inputs(
            inputs,
            client=client,
            memory_budget=self.memory_budget,
            n_threads=n_threads,
            scratch=self.scratch,
            read_options=parse_read_options(read_options),
            model_features=model.features if model else None,
            schema=model.input_schema if model else None,
            should_group_by_query=self._task == "ranking",
            has_class_labels=self._task == "classification",
            max_counted_categories=self._max_counted_categories,
        ) as opened_inputs:
            n_worker_threads = self.n_jobs if self.n_jobs and self.n_jobs > 0 else None
            yield JobRunner(
                opened_inputs, n_threads, n_worker_threads, self.memory_budget, self.scratch
            )

    @contextlib.contextmanager
    def _open_fit_inputs(
        self,
        inputs: Sequence[FitInput],
        client: ClientLike,
        read_options: ReadOptionsLike,
        previous_model: Ensemble | None,
    ) -> Iterator[JobRunner]:
        """Like `_open_inputs`. Log the jobs of the `with` block, and then set `fit_report_`."""
        recorder = FitRecorder(type(self).__name__)
        with observe_events(recorder.handle_event), contextlib.ExitStack() as stack:
            with show_task_progress("reading", self.verbose):
                runner = stack.enter_context(
                    self._open_inputs(inputs, client, read_options, previous_model)
                )
            recorder.record_inputs(runner.tables)
            yield runner
        self.fit_report_ = recorder.build_report()

    def _check_target_count(self, table: BlockTable, model: Ensemble | None) -> int:
        """Validate and return the number of target columns.

        It must be 1 unless `_supports_multi_output`, in which case it must equal `model.n_outputs`
        if `model` is not None.
        """
        n_targets, expected_count = len(table.metadata_columns["target"]), 1
        if self._supports_multi_output:
            expected_count = model.n_outputs if model else n_targets
        if n_targets != expected_count:
            raise ValueError(
                f"y has {n_targets} columns, but {type(self).__name__} expects {expected_count}."
            )
        return n_targets

    def _get_features(self, table: BlockTable, previous_model: Ensemble | None) -> FeatureList:
        """Return the features of `previous_model`, or derive them from `table` if it is None."""
        if previous_model is None:
            return make_initial_features(table, self.categorical_features)
        features = previous_model.feature_list
        items = features.categorical.items()
        return features.replace_features(
            {index: update_category_order(feature, table) for index, feature in items}
        )

    def _finish_fit(
        self,
        ensemble: Ensemble,
        table: BlockTable,
        bin_mapper: BinMapper,
        labels: pa.Array | None,
        **metadata: Any,
    ) -> None:
        """Store the fitted state in the model's metadata, and set the fitted attributes from it."""
        schema, target_type = table.input_schema, table.metadata_columns["target"][0]
        # With `warm_start`, `features_with_missing` is the union over this fit and all earlier
        # fits.
        features_with_missing = bin_mapper.features_with_missing.union(
            schema.features_with_missing or ()
        )
        metadata = {
            "estimator": _get_public_class_name(type(self)),
            "parameters": encode_parameters(self.get_params(deep=False)),
            "input_schema": replace(schema, features_with_missing=features_with_missing).to_json(),
            "classes": None if labels is None else _encode_labels(labels, target_type),
            **metadata,
        }
        ensemble = replace(ensemble, metadata=metadata, distributions=bin_mapper.distributions)
        self._set_fitted_attributes(ensemble)

    def _set_fitted_attributes(self, ensemble: Ensemble) -> None:
        self.ensemble_ = ensemble
        self.n_features_in_ = len(ensemble.features)
        self.__dict__.pop("feature_names_in_", None)
        if ensemble.metadata["classes"] is not None:
            labels = _decode_labels(ensemble.metadata["classes"])
            self.classes_ = labels.to_numpy(zero_copy_only=False, writable=True)

    @functools.cached_property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features. They are created on first use, as there may be millions."""
        if not self._model.input_schema.has_names:
            raise AttributeError("feature_names_in_ is undefined, because X had no column names.")
        return np.array(list(self._model.feature_list.names), object)

    def _get_base_margin_columns(
        self, base_margin: ColumnLike, requires_names: bool = False
    ) -> list[str] | None:
        """Return the names of the columns of X that contain the base margins.

        Return None if `base_margin` is None, which selects the base margin columns that `fit` used.
        The list is empty if `base_margin` is 0 or an array; with `requires_names`, an array raises
        ValueError.
        """
        if base_margin is None:
            return None
        if requires_names and is_base_margin_array(base_margin):
            raise ValueError(
                "base_margin cannot be an array when the output is streamed or lazy. Pass the "
                "name of a column of X, or 0."
            )
        if names := parse_column_names(base_margin):
            check_margin_count(len(names), self._model)
        return names

    def _make_row_mapper(
        self,
        base_margin_columns: list[str] | None,
        read_options: ReadOptionsLike,
        client: ClientLike = None,
    ) -> RowMapper:
        model, options = self._model, parse_read_options(read_options)
        resources = Resources(client, self.memory_budget, self._n_threads, self.scratch)
        return RowMapper(
            model.features, resources, model.input_schema, base_margin_columns, options
        )


def parse_read_options(options: ReadOptionsLike) -> ReadOptions | None:
    """Convert a dict of options to `ReadOptions`."""
    if options is None or isinstance(options, ReadOptions):
        return options
    try:
        return ReadOptions(**options)
    except TypeError as error:
        names = ", ".join(ReadOptions.__dataclass_fields__)
        raise ValueError(f"read_options must be a dict with keys from {names}: {error}") from None


def get_storage_options(read_options: ReadOptionsLike) -> Mapping[str, Any] | None:
    """Return the fsspec options in `read_options`, which also apply to a checkpoint."""
    options = parse_read_options(read_options)
    return options.storage_options if options else None


def check_has_target(training_input: FitInput) -> None:
    """Raise ValueError if `y` is None."""
    if training_input.target is None:
        raise ValueError(MISSING_TARGET_MESSAGE)


def check_warm_start_size(n_estimators: int | None, n_fitted: int) -> None:
    """Raise ValueError unless `n_estimators >= n_fitted`, the number of fitted rounds or trees."""
    if n_estimators is None or n_estimators < n_fitted:
        raise ValueError(
            f"With warm_start, n_estimators is the new total, so it must be at least {n_fitted}, "
            f"not {n_estimators}."
        )


def _get_public_class_name(estimator_class: type) -> str:
    """Return the name of the first dtrees class in the MRO.

    The model file stores this name, so that `load` does not have to import a user-defined subclass.
    """
    bases = estimator_class.__mro__
    return next(base for base in bases if base.__module__.startswith("dtrees.")).__name__


@complete_docstrings
def load(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Read a model that `save` wrote. The file contains no code, and is validated before use.

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved.
    """
    ensemble = serialization.load_model(path, storage_options)
    location = redact_secrets(os.fspath(path))
    if "checkpoint" in str(ensemble.metadata.get("format")):
        raise ValueError(
            f"{location!r} is a checkpoint, not a model. Finish the fit that wrote it, and save "
            "the estimator."
        )
    try:
        estimator_class = getattr(dtrees, ensemble.metadata["estimator"])
        if not issubclass(estimator_class, TreeEstimator):
            raise TypeError(f"{estimator_class.__name__} is not an estimator")
        estimator = estimator_class(**decode_parameters(ensemble.metadata["parameters"]))
        estimator._set_fitted_attributes(ensemble)
        estimator.fit_report_ = None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"Cannot load {location!r}: it does not describe an estimator that this release "
            f"supports ({error!r}). Upgrade dtrees, or save the model again."
        ) from error
    return estimator


def encode_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that affect the model, as JSON values for the model file."""
    names = sorted(parameters.keys() - _EXECUTION_PARAMETERS)
    return {name: _encode_value(parameters[name]) for name in names}


def decode_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Invert `encode_parameters`."""
    return {
        name: dict(map(tuple, value["items"])) if isinstance(value, dict) else value
        for name, value in parameters.items()
    }


def _encode_labels(labels: pa.Array, original_type: pa.DataType) -> dict[str, Any]:
    """Encode `labels` in the type of the original target, so that predictions have that type."""
    dtype = original_type.value_type if pa.types.is_dictionary(original_type) else original_type
    dtype = pa.string() if is_text(dtype) else dtype
    labels = labels.cast(dtype).view(get_physical_type(dtype))
    values = [label.hex() if isinstance(label, bytes) else label for label in labels.to_pylist()]
    return {"type": str(dtype), "values": values}


def _decode_labels(encoded: Mapping[str, Any]) -> pa.Array:
    values, dtype = encoded["values"], parse_arrow_type(encoded["type"])
    return pa.array(list(map(bytes.fromhex, values)) if "binary" in str(dtype) else values, dtype)


def get_class_labels(model: Ensemble | None) -> list[Any] | None:
    """Return the class labels of `model`, or None if it is None or not a classifier."""
    encoded = model and model.metadata["classes"]
    return _decode_labels(encoded).to_pylist() if encoded else None


def _encode_value(value: Any) -> Any:
    """Convert the value of a parameter to a JSON value."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or isinstance(value, str | int | float):
        return value
    # Store None, because the placeholder string below would not be a valid random_state.
    if isinstance(value, np.random.RandomState):
        return None
    # Store key-value pairs, because a JSON object would convert the keys to strings.
    if isinstance(value, Mapping):
        return {"items": [_encode_value(item) for item in value.items()]}
    if isinstance(value, set | frozenset):
        return sorted(map(_encode_value, value), key=repr)
    if isinstance(value, list | tuple | range):
        return list(map(_encode_value, value))
    # Functions and other objects are stored as a "<name>" placeholder. If the loaded estimator is
    # refitted, parameter validation rejects the placeholder.
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
