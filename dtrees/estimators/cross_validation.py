"""Cross-validation on the folds of a `Dataset`. Other inputs are first copied to one."""

import contextlib
import inspect
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
from sklearn.base import clone

from dtrees.data.blocks import MetadataColumn
from dtrees.data.header import inspect_input, open_if_dataset
from dtrees.data.ingest import Dataset
from dtrees.data.matrix import ClientLike, InputData, is_dataset, is_stream_input, resolve_client
from dtrees.data.metadata_columns import ARGUMENT_NAMES, is_zero, parse_column_names
from dtrees.data.partitions import Resources
from dtrees.data.temporary_dataset import attach_columns, open_temporary_dataset
from dtrees.data.validation import MISSING_TARGET_MESSAGE
from dtrees.display.plots import format_table, render_text_table
from dtrees.estimators.base import ColumnLike, ReadOptionsLike, TreeEstimator, parse_read_options
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.evaluation import MetricNames
from dtrees.metrics.report import format_number
from dtrees_storage.resources import resolve_thread_count
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns, match_columns

type Fold = tuple[Dataset, Dataset]

#: The equivalents of the parameters of scikit-learn's `cross_validate`.
_NAMES_BY_SKLEARN_NAME = {"scoring": "metrics", "groups": "by"}


class FoldScores(dict[str, np.ndarray]):
    """The result of `cross_validate`: a dict of each metric's value on each fold.

    It is displayed as a table, with the mean and the standard deviation over the folds.
    """

    def __repr__(self) -> str:
        return format_table(self._make_rows(), str.rjust) if self else "{}"

    def _repr_html_(self) -> str:
        return render_text_table(self._make_rows())

    def _make_rows(self) -> list[list[str]]:
        n_folds = max(map(len, self.values()), default=0)
        columns = [["fold", *map(str, range(n_folds)), "mean", "std"]]
        for name, values in self.items():
            columns.append([name, *map(format_number, [*values, np.mean(values), np.std(values)])])
        return list(map(list, zip(*columns, strict=True)))


@complete_docstrings
def cross_validate(
    estimator: Any,
    data: InputData,
    y: ColumnLike,
    *,
    cv: int | Iterable[Fold] = 5,
    by: ColumnLike = None,
    ordered: bool = False,
    gap: timedelta | float | None = None,
    metrics: MetricNames = None,
    random_state: int = 0,
    client: ClientLike = None,
    read_options: ReadOptionsLike = None,
    **fit_options: Any,
) -> FoldScores:
    """Fit and evaluate a clone of an estimator on each fold.

    Parameters
    ----------
    estimator : estimator
        A dtrees estimator.
    data : Dataset, path, table, array or Dask collection
        The rows. The folds of a Dataset are views of it. Any other input is read once, into a
        temporary Dataset in the estimator's `scratch` directories.
    y : str, list of str or array-like
        The names of the target columns or, for data in memory or a Dask collection, the targets.
    cv : int or list of (Dataset, Dataset)
        The number of folds, or a (train, test) pair for each fold, as from `Dataset.folds`. The
        pairs are used in place of `data`.
    by : str or array-like
        The key column, or each row's key. Rows with equal keys are assigned to the same fold.
        `None` uses `group`, if given. A key column is also a feature, unless it is in `drop`.
    ordered : bool
        Whether each fold trains only on rows with smaller keys than its test rows, as in
        `Dataset.folds`.
    gap : timedelta or number
        With `ordered`, the range of keys before the test rows that is omitted from training.
    random_state : int
        The seed of the hash that assigns rows to folds. Ordered folds do not use it.
    client : distributed.Client
        The Dask client to run on. `None` uses the default client if there is one.
    **fit_options : dict
        Passed to `fit`. `sample_weight`, `group` and `base_margin` also apply to the metrics.

    Returns
    -------
    dict of str to ndarray of shape (n_folds,)
        The value of each metric on each fold. The dict is displayed as a table.
    """
    if not isinstance(estimator, TreeEstimator):
        raise ValueError(f"estimator must be a dtrees estimator, not {type(estimator).__name__}.")
    if y is None:
        raise ValueError(MISSING_TARGET_MESSAGE)
    _check_fit_options(estimator, fit_options)
    options = parse_read_options(read_options) or ReadOptions()
    data = open_if_dataset(data, options.storage_options)
    arguments = {**fit_options, "y": y, "by": by}
    with contextlib.ExitStack() as stack:
        if isinstance(cv, numbers.Integral):
            _check_fold_options(int(cv), by, ordered, gap)
            if not is_dataset(data):
                # The folds are Datasets, which run on the default client even if `data` does not.
                client, n_threads = (
                    resolve_client(client, ""),
                    resolve_thread_count(estimator.n_jobs),
                )
                resources = Resources(client, estimator.memory_budget, n_threads, estimator.scratch)
                data, arguments, unused_columns = _move_values_to_columns(data, arguments, options)
                data = stack.enter_context(
                    open_temporary_dataset(data, unused_columns, options, resources)
                )
            elif options.filters is not None:
                data = data.filter(options.filters)
            options = replace(options, filters=None)
            _check_column_names(arguments)
            if ordered:
                folds = data.folds(cv, by=arguments["by"], ordered=True, gap=gap)
            else:
                key = arguments["by"] or arguments.get("group")
                folds = data.folds(cv, by=key, random_state=random_state)
        else:
            if by is not None or ordered or gap is not None:
                raise ValueError("by, ordered and gap apply only if cv is a number of folds.")
            folds = _parse_folds(cv, data)
            _check_column_names(arguments)
        del arguments["by"]
        arguments |= {"client": client, "read_options": options}
        return _score_folds(estimator, folds, metrics, arguments)


def _score_folds(
    estimator: Any, folds: Iterable[Fold], metrics: MetricNames, fit_arguments: Mapping[str, Any]
) -> FoldScores:
    shared_names = fit_arguments.keys() & {*ARGUMENT_NAMES.values(), "client", "read_options"}
    shared_arguments = {name: fit_arguments[name] for name in shared_names}
    reports = []
    for fold_index, (train, test) in enumerate(folds):
        try:
            model = clone(estimator).fit(train, **fit_arguments)
            reports.append(model.evaluate(test, metrics=metrics, **shared_arguments))
        except ValueError:
            _check_fold_has_rows(fold_index, train, test)  # Only now, because it takes a pass.
            raise
    names = [name for name in reports[0] if all(name in report for report in reports)]
    return FoldScores({name: np.array([report[name] for report in reports]) for name in names})


def _check_fit_options(estimator: Any, names: Iterable[str]) -> None:
    parameters = inspect.signature(estimator.fit).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return  # A subclass may forward its keywords.
    for name in names:
        if name not in parameters:
            equivalent = _NAMES_BY_SKLEARN_NAME.get(name)
            raise TypeError(
                f"{name} is a parameter of neither cross_validate nor "
                f"{type(estimator).__name__}.fit." + (f" Use {equivalent}." if equivalent else "")
            )


def _check_fold_has_rows(fold_index: int, train: Dataset, test: Dataset) -> None:
    for name, view in {"training": train, "test": test}.items():
        if not len(view):
            raise ValueError(
                f"Fold {fold_index} has no {name} rows. Hashed folds need many more rows, and "
                "distinct values of by, than cv. Reduce cv, or pass it non-empty (train, test) "
                "pairs from Dataset.filter."
            ) from None


def _check_fold_options(cv: int, by: ColumnLike, ordered: bool, gap: object) -> None:
    """Reject invalid options before the input is copied."""
    if cv < 2:
        raise ValueError(f"cv must be 2 or more, not {cv}.")
    if ordered and by is None:
        raise ValueError("ordered=True requires by, the column that orders the rows.")
    if gap is not None and not ordered:
        raise ValueError("gap requires ordered=True.")


def _parse_folds(cv: Any, data: InputData) -> list[Fold]:
    folds = list(cv) if isinstance(cv, Iterable) and not is_dataset(cv) else []
    if not folds or not all(
        isinstance(fold, list | tuple) and len(fold) == 2 and all(map(is_dataset, fold))
        for fold in folds
    ):
        raise ValueError(
            "cv must be a number of folds, or a list of (train, test) Datasets as from "
            "Dataset.folds. For a splitter or row indices, use scikit-learn's cross_validate."
        )
    if is_dataset(data) and any(train.schema.names != data.schema.names for train, _ in folds):
        raise ValueError("The folds in cv do not have the columns of data. Pass data.folds(...).")
    return folds


def _check_column_names(arguments: Mapping[str, Any]) -> None:
    for name in ARGUMENT_NAMES.values():
        argument = arguments.get(name)
        if not (argument is None or is_zero(argument) or parse_column_names(argument)):
            raise ValueError(f"Pass {name} as the name of one of the dataset's columns.")


def _move_values_to_columns(
    data: InputData, arguments: Mapping[str, Any], options: ReadOptions
) -> tuple[InputData, dict[str, Any], list[str]]:
    """Make each of `arguments` that has a value per row a column of `data`.

    Return the new data, the arguments with column names in place of values, and the dropped columns
    that no argument names, which need not be copied.
    """
    header = None if is_stream_input(data) else inspect_input(data, options)[1]
    used_columns: list[str] = []
    values_by_kind: dict[MetadataColumn, Any] = {}
    for metadata_kind, name in ARGUMENT_NAMES.items():
        if (argument := arguments.get(name)) is None or is_zero(argument):
            continue
        names = parse_column_names(argument)
        if isinstance(argument, str) or (names and not (header and len(names) == header.n_rows)):
            used_columns += match_columns(names, header.names) if header else names
        else:
            values_by_kind[metadata_kind] = argument
    labels = arguments.get("drop")
    labels = [labels] if isinstance(labels, str | int) else [] if labels is None else labels
    prefix = "x" if header and header.is_matrix else ""
    dropped = [label if isinstance(label, str) else f"{prefix}{label}" for label in labels]
    dropped = match_columns(dropped, header.names) if header else dropped
    stored_dropped = list(find_columns(dropped, used_columns))
    data, names_by_kind = attach_columns(data, values_by_kind)
    new_arguments = {**arguments, "drop": [*stored_dropped, *names_by_kind.get("segment", ())]}
    for metadata_kind, names in names_by_kind.items():
        new_arguments[ARGUMENT_NAMES[metadata_kind]] = names[0] if len(names) == 1 else names
    return data, new_arguments, [name for name in dropped if name not in stored_dropped]
